"""A cluster's folder at its site. docs/formats.md has the layout."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from launcher import paths, plan
from launcher.errors import ClusterError, ConfigError
from launcher.files import encode_json, parse_versioned
from launcher.hosts import HERE, Host
from launcher.node.attempt import Attempt, Outcome

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"


class Allocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to find the job again: a scheduler's id, a process, or both."""

    job: str = ""
    host: str = ""
    pid: int = 0
    birth: str = ""  # tells the process from a later one with its pid


@dataclass(frozen=True)
class Signs:
    """What an attempt's small files said at one moment."""

    ended: dict[str, Any] | None
    finished: bool
    outcome: Outcome | None
    ready: dict[str, Any] | None
    head: dict[str, Any] | None
    started: bool
    allocation: Allocation | None


class Record:
    """ROOT/clusters/NAME/N, where N counts the uses of the name: earlier results stay put."""

    def __init__(self, folder: Path, host: Host = HERE, known: plan.Plan | None = None) -> None:
        self.folder, self.host = folder, host
        self.attempt = Attempt(folder / "attempts/1")
        self.script = folder / "job.sh"
        self.runtime = folder / "runtime"
        self.snapshot = folder / "workdir"
        self.ended = self.attempt.folder / "ended.json"
        self.submission = folder / "allocations/1.submit"
        self._allocation = folder / "allocations/1.json"
        self._seen: dict[Path, bytes] = {}
        if known:
            self.plan = known

    @cached_property
    def plan(self) -> plan.Plan:
        text = self._written_once(self.attempt.plan)[0] or b""
        return parse_versioned(text, str(self.attempt.plan), plan.Plan, plan.VERSION)

    @property
    def place(self) -> tuple[str, str]:
        """The same for every use of one name at one site."""
        return self.host.ssh, str(self.folder.parent)

    @property
    def shown_folder(self) -> str:
        return str(self.folder)

    @property
    def secrets(self) -> dict[str, Any]:
        if not (found := _json(self._written_once(self.attempt.secrets)[0])):
            raise ClusterError(f"cannot read {self.attempt.secrets}")
        return found

    def look(self) -> Signs:
        """Later signs are read first, so that none is seen without those that came before it."""
        attempt = self.attempt
        ended, finished, outcome, ready, head, started, allocation = self._written_once(
            *(self.ended, attempt.finished, attempt.outcome_file, attempt.ready, attempt.head),
            *(attempt.started, self._allocation),
        )
        return Signs(
            ended=_json(ended),
            finished=finished is not None,
            outcome=None if outcome is None else attempt.parse_outcome(outcome),
            ready=_json(ready),
            head=_json(head),
            started=started is not None,
            allocation=msgspec.convert(_json(allocation), Allocation | None),
        )

    def allocation(self) -> Allocation | None:
        found = _json(self._written_once(self._allocation)[0])
        return None if found is None else msgspec.convert(found, Allocation)

    def save_allocation(self, allocation: Allocation) -> None:
        self.host.write(self._allocation, encode_json(allocation))

    def save_ending(self, ending: object) -> None:
        if self.exists():
            self.host.write(self.ended, encode_json(ending))

    def exists(self) -> bool:
        return self.host.read(self.attempt.plan) != [None]

    def claim(self, outcome: Outcome) -> None:
        """Says how the attempt ended, unless someone has."""
        rank = "-" if outcome.rank is None else outcome.rank
        script = (paths.shipped("scripts") / "outcome.sh").read_text()
        words = (outcome.kind, outcome.phase, rank, outcome.message, outcome.code)
        self.host.must(f'{script}\nclaim_outcome "$@"', self.attempt.folder, *words)

    def node_names(self) -> list[str]:
        ranks = range(self.plan.resources.nodes)
        names = self._written_once(*(self.attempt.node(rank) / "name" for rank in ranks))
        return [(name or b"").decode().strip() or f"node {n}" for n, name in enumerate(names)]

    def kept_results(self, wanted: list[str]) -> dict[str, bytes] | None:
        """The results themselves, where they are no longer files on a host."""
        return None

    def dispose(self) -> None:
        """Removes what an ended cluster would otherwise hold on to. A folder holds nothing."""

    def discard(self) -> None:
        """For a job that was refused. The folder above may hold earlier uses of the name."""
        self.host.shell('rm -rf "$1"; rmdir "${1%/*}"', self.folder)

    def _written_once(self, *files: Path) -> list[bytes | None]:
        """Files that never change once they are there, and so are read once."""
        if unseen := [file for file in files if file not in self._seen]:
            found = zip(unseen, self.host.read(*unseen), strict=True)
            self._seen.update((file, text) for file, text in found if text is not None)
        return [self._seen.get(file) for file in files]


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise ConfigError(
            f"{name!r} cannot name a cluster",
            hint="at most 40 letters, digits, dots, dashes and underscores",
        )


def records_in(host: Host, root: Path, name: str | None = None) -> list[Record]:
    """The latest use of each name, or of one."""
    folders = [file.parent for file in host.glob(root / "clusters", f"{name or '*'}/*/plan.json")]
    uses = sorted((f for f in folders if f.name.isdecimal()), key=lambda folder: int(folder.name))
    return [Record(folder, host) for folder in {use.parent: use for use in uses}.values()]


def upcoming(host: Host, root: Path, name: str) -> Record:
    taken = [int(f.name) for f in host.glob(root / "clusters" / name, "*") if f.name.isdecimal()]
    return Record(root / "clusters" / name / str(max(taken, default=0) + 1), host)


def _json(text: bytes | None) -> dict[str, Any] | None:
    """None also for a file that a crash of the storage has emptied."""
    try:
        found: dict[str, Any] = json.loads(text or b"")
    except ValueError:
        return None
    return found
