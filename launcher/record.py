"""A cluster's folder at its site, and the ways to find one. docs/formats.md has the layout."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from launcher import paths, plan
from launcher.errors import ClusterError, ConfigError
from launcher.files import read_versioned, write_json
from launcher.node.attempt import Attempt, load

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"


class Allocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to find the job again: a scheduler's id, a process, or both."""

    job: str = ""
    host: str = ""
    pid: int = 0
    birth: str = ""  # tells the process from a later one with its pid


class Record:
    """ROOT/clusters/NAME/N, where N counts the uses of the name: earlier results stay put."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.attempt = Attempt(folder / "attempts/1")
        self.script = folder / "job.sh"
        self.runtime = folder / "runtime"
        self.ended = self.attempt.folder / "ended.json"
        self._allocation = folder / "allocations/1.json"

    @cached_property
    def plan(self) -> plan.Plan:
        return read_versioned(self.attempt.plan, plan.Plan, plan.VERSION)

    @property
    def key(self) -> str:
        return str(load(self.attempt.secrets)["key"])

    def allocation(self) -> Allocation | None:
        found = load(self._allocation)
        return None if found is None else msgspec.convert(found, Allocation)

    def save_allocation(self, allocation: Allocation) -> None:
        write_json(self._allocation, allocation)


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise ConfigError(
            f"{name!r} cannot name a cluster",
            hint="at most 40 letters, digits, dots, dashes and underscores",
        )


def latest(root: Path, name: str) -> Record | None:
    records = (Record(root / "clusters" / name / str(n)) for n in reversed(_uses(root, name)))
    return next((record for record in records if record.attempt.plan.exists()), None)


def upcoming(root: Path, name: str) -> Record:
    return Record(root / "clusters" / name / str(max(_uses(root, name), default=0) + 1))


def create(record: Record) -> None:
    """Making the folder is what takes the name: of two who try at once, one fails."""
    record.folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    record.folder.parent.mkdir(exist_ok=True)
    try:
        record.folder.mkdir(mode=0o700)
    except FileExistsError:
        name = record.folder.parent.name
        raise ClusterError(f"another `up` has just taken the name {name}") from None
    record.attempt.folder.mkdir(parents=True)
    record.attempt.output.mkdir()


def records_in(root: Path) -> Iterator[Record]:
    for name in _listing(root / "clusters"):
        if record := latest(root, name):
            yield record


def remember_root(root: Path) -> None:
    """Notes a site's folder on this machine, so that its clusters are found by name alone."""
    note = paths.state_dir() / "roots" / f"{hashlib.sha256(bytes(root)).hexdigest()[:16]}.json"
    with suppress(OSError):  # with a full home, --site still finds them
        if not note.exists():
            write_json(note, {"version": 1, "root": str(root)})


def known_roots() -> list[Path]:
    notes = map(load, sorted(paths.state_dir().glob("roots/*.json")))
    return [Path(note["root"]) for note in notes if note]


def _uses(root: Path, name: str) -> list[int]:
    return sorted(int(entry) for entry in _listing(root / "clusters" / name) if entry.isdecimal())


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
