"""This machine's notes of where its clusters are, so that a name alone finds one."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher import paths
from launcher.errors import ConfigError
from launcher.files import read_versioned, write_json
from launcher.hosts import HERE, host_at
from launcher.node.attempt import load
from launcher.plan import Plan
from launcher.progress import log
from launcher.record import Record
from launcher.status import Status

VERSION = 1


class Bookmark(msgspec.Struct, frozen=True):
    """A cluster elsewhere. With its plan and its last status here, listing it needs no login."""

    ssh: str
    folder: str
    plan: Plan
    final: Status | None = None
    version: int = VERSION

    def record(self) -> Record:
        if self.plan.kube:
            from launcher.kube.record import KubeRecord

            return KubeRecord(self.plan)
        return Record(Path(self.folder), host_at(self.ssh), self.plan)


def remember(record: Record) -> None:
    with suppress(OSError):  # with a full home, --site still finds it
        if record.host is not HERE:
            bookmark = Bookmark(record.host.ssh, str(record.folder), record.plan)
            write_json(file_of(record), bookmark)
        elif not (note := _note("roots", root := str(record.folder.parents[2]))).exists():
            write_json(note, {"version": 1, "root": root})


def note_end(record: Record, final: Status) -> None:
    with suppress(OSError):
        if (file := file_of(record)).exists():
            write_json(file, Bookmark(record.host.ssh, str(record.folder), record.plan, final))


def forget(record: Record) -> None:
    file_of(record).unlink(missing_ok=True)


def known_roots() -> list[Path]:
    """The sites' folders on this machine's own file systems."""
    notes = map(load, sorted(paths.state_dir().glob("roots/*.json")))
    return [Path(note["root"]) for note in notes if note]


def bookmarks() -> list[Bookmark]:
    found = []
    for file in sorted(paths.state_dir().glob("bookmarks/*.json")):
        try:
            found.append(read_versioned(file, Bookmark, VERSION))
        except ConfigError as error:
            log.warning("%s", error)
    return found


def file_of(record: Record) -> Path:
    return _note("bookmarks", record.plan.job_name)


def _note(kind: str, identity: str) -> Path:
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    return paths.state_dir() / kind / f"{digest[:16]}.json"
