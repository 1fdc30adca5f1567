"""This machine's notes of where its clusters are, so that a name alone finds one."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.config.plan import Plan
from launcher.errors import ConfigError
from launcher.hosts import HERE, host_at
from launcher.node.attempt import load
from launcher.state.folder_store import FolderStore
from launcher.state.model import Status
from launcher.util import paths
from launcher.util.files import read_versioned, write_json
from launcher.util.progress import log

VERSION = 1


class IndexEntry(msgspec.Struct, frozen=True):
    """A cluster elsewhere. With its plan and its last status here, listing it needs no login."""

    ssh: str
    folder: str
    plan: Plan
    final: Status | None = None
    version: int = VERSION

    def record(self) -> FolderStore:
        if self.plan.kube:
            from launcher.backends.kuberay.store import ConfigMapStore

            return ConfigMapStore(self.plan)
        return FolderStore(Path(self.folder), host_at(self.ssh), self.plan)


def remember(record: FolderStore) -> None:
    with suppress(OSError):  # with a full home, --site still finds it
        if record.host is not HERE:
            bookmark = IndexEntry(record.host.ssh, str(record.folder), record.plan)
            write_json(file_of(record), bookmark)
        elif not (note := _note("roots", root := str(record.folder.parents[2]))).exists():
            write_json(note, {"version": 1, "root": root})


def note_end(record: FolderStore, final: Status) -> None:
    with suppress(OSError):
        if (file := file_of(record)).exists():
            write_json(file, IndexEntry(record.host.ssh, str(record.folder), record.plan, final))


def forget(record: FolderStore) -> None:
    file_of(record).unlink(missing_ok=True)


def known_roots() -> list[Path]:
    """The sites' folders on this machine's own file systems."""
    notes = map(load, sorted(paths.state_dir().glob("roots/*.json")))
    return [Path(note["root"]) for note in notes if note]


def bookmarks() -> list[IndexEntry]:
    found = []
    for file in sorted(paths.state_dir().glob("bookmarks/*.json")):
        try:
            found.append(read_versioned(file, IndexEntry, VERSION))
        except ConfigError as error:
            log.warning("%s", error)
    return found


def file_of(record: FolderStore) -> Path:
    return _note("bookmarks", record.plan.job_name)


def _note(kind: str, identity: str) -> Path:
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    return paths.state_dir() / kind / f"{digest[:16]}.json"
