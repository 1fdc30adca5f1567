"""This machine's index of where its clusters are, so that a name alone finds one."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from launcher.backends.registry import get_backend, load_site, site_names
from launcher.config.plan import Plan, Revision
from launcher.errors import AccessError, ConfigError
from launcher.state.model import Status
from launcher.state.store import ClusterStore
from launcher.util import paths
from launcher.util.files import read_versioned, write_json
from launcher.util.progress import log

VERSION = 1


class IndexEntry(msgspec.Struct, frozen=True):
    """A cluster that is not on this machine's file systems. It is stored under bookmarks/.

    The entry has its plan and its final status, so listing an ended cluster needs no login.
    """

    ssh: str
    folder: str
    plan: Plan
    final: Status | None = None
    version: int = VERSION
    run: int = 0  # see ClusterStore.run_number
    jobs: tuple[str, ...] = ()  # the ids of all its jobs, once it has ended
    revision: Revision | None = None  # its first, likewise

    def open(self) -> ClusterStore:
        store: ClusterStore = get_backend(self.plan.backend).open(self.plan, self.ssh, self.folder)
        return store


class _RootEntry(msgspec.Struct, frozen=True):
    """A site's folder on this machine's file systems. It is stored under roots/."""

    root: str
    version: int = VERSION


def remember(store: ClusterStore) -> None:
    """Notes a new cluster, or the site's folder if this machine can read that directly."""
    with suppress(OSError):  # with a full home, --site still finds it
        paths.make_state_dir()
        root = store.site_root
        if not root or root.host.ssh:
            write_json(file_of(store), _entry_of(store))
        else:
            write_json(_file("roots", str(root.path)), _RootEntry(str(root.path)))


def note_end(store: ClusterStore, final: Status) -> None:
    """Saves what it takes to list the cluster, and to find it by a job id, without a login."""
    file = file_of(store)
    with suppress(OSError):
        if not file.exists():
            return
        with suppress(ConfigError):
            if read_versioned(file, IndexEntry, VERSION).final:
                return
        jobs: list[str] = []
        revision = None
        with suppress(AccessError, OSError):
            jobs = store.job_ids()
            revision = store.first_revision()
        write_json(
            file, replace(_entry_of(store), final=final, jobs=tuple(jobs), revision=revision)
        )


def noted_revision(store: ClusterStore) -> Revision | None:
    with suppress(ConfigError, OSError):
        return read_versioned(file_of(store), IndexEntry, VERSION).revision
    return None


def _entry_of(store: ClusterStore) -> IndexEntry:
    return IndexEntry(store.ssh, str(store.folder), store.plan, run=store.run_number)


def forget(store: ClusterStore) -> None:
    file_of(store).unlink(missing_ok=True)


def local_roots() -> list[Path]:
    """The sites' folders on this machine's own file systems."""
    found = []
    for file in sorted(paths.state_dir().glob("roots/*.json")):
        try:
            found.append(Path(read_versioned(file, _RootEntry, VERSION).root))
        except (ConfigError, OSError) as error:
            root = _known_root_of(file)
            if root:
                found.append(root)
            else:
                log.warning("%s; --site still finds that site's clusters", error)
    return found


def _known_root_of(file: Path) -> Path | None:
    """Finds the folder of a damaged entry among the known sites, by the hash in the file's name."""
    for name in site_names():
        with suppress(ConfigError):
            root = load_site(name).root()
            if _file("roots", str(root)) == file:
                return root
    return None


def entries() -> list[IndexEntry]:
    """Every entry that can be used. The others get a warning."""
    found = []
    for file in sorted(paths.state_dir().glob("bookmarks/*.json")):
        try:
            found.append(read_versioned(file, IndexEntry, VERSION))
        except (ConfigError, OSError) as error:
            log.warning("%s", error)
    return found


def file_of(store: ClusterStore) -> Path:
    return _file("bookmarks", store.plan.job_name)


def _file(folder: str, identity: str) -> Path:
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    return paths.state_dir() / folder / f"{digest[:16]}.json"
