"""Chooses the folder that `pull` writes to, so that it never mixes two runs of a name."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from launcher.errors import ClusterError
from launcher.state.store import ClusterStore, parse_json
from launcher.util import paths
from launcher.util.files import write_file, write_json
from launcher.util.progress import log

_RECORD = ".launcher-runs"  # for each name, the unique job name and the number of the run
_IGNORE_ALL = b"# Keeps these out of the next job's copy.\n*\n"


class PullFolder:
    def __init__(self, store: ClusterStore, reference: str, output: str | Path | None) -> None:
        self.path = paths.expand_user(output or Path("results", reference.replace("/", "-run")))
        self._store = store
        self._is_default = not output
        self._is_latest = "/" not in reference

    def holds_this_run(self) -> bool:
        plan = self._store.plan
        return self._runs().get(plan.name, ("", 0))[0] == plan.job_name

    def make_way(self) -> None:
        """Moves another run's results aside. Raises ClusterError if the user named the folder."""
        plan = self._store.plan
        job_name, number = self._runs().get(plan.name, ("", 0))
        if job_name == plan.job_name or not (self.path.is_dir() and os.listdir(self.path)):
            return
        may_hold_earlier_run = self._is_default and self._is_latest and self._store.run_number > 1
        if not (job_name or may_hold_earlier_run):
            return
        if not self._is_default:
            message = f"{self.path} holds the results of another run of {plan.name}"
            raise ClusterError(message, hint="another --output, or move that folder away")
        stem = f"{plan.name}-run{number}" if number else f"{plan.name}-earlier"
        names = itertools.chain([stem], (f"{stem}.{count}" for count in itertools.count(2)))
        aside = next(path for path in map(self.path.with_name, names) if not os.path.lexists(path))
        self.path.rename(aside)
        log.info("Moved the results of an earlier run from %s to %s", self.path, aside)

    def mark(self, is_whole_run: bool) -> None:
        """Notes whose results it holds. A few chosen files may go to any folder, such as `.`."""
        if self._is_default and not self.path.exists():
            write_file(self.path / ".launcherignore", _IGNORE_ALL)
        if self._is_default or is_whole_run:
            plan = self._store.plan
            runs = self._runs() | {plan.name: (plan.job_name, self._store.run_number)}
            write_json(self.path / _RECORD, runs)

    def _runs(self) -> dict[str, tuple[str, int]]:
        file = self.path / _RECORD
        data = file.read_bytes() if file.is_file() else None
        return parse_json(data, dict[str, tuple[str, int]]) or {}
