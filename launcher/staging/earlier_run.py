"""What the site has kept of a run: its code, its lock and its results."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from launcher.build.lock.lockfile import VERSION, Lock
from launcher.errors import ClusterError, ConfigError
from launcher.hosts import HERE, Host
from launcher.node.protocol.folders import ClusterFolder
from launcher.state.store import ClusterStore
from launcher.util import paths
from launcher.util.files import parse_versioned
from launcher.util.progress import step


class EarlierRun:
    """A run that is to be repeated. Raises ClusterError if too little is known of it."""

    def __init__(self, store: ClusterStore, resumes: bool) -> None:
        plan = store.plan
        self.plan = plan
        self.reference = f"{plan.name}/{store.run_number}"
        self.resumes = resumes
        if not (plan.given and plan.origin):
            message = f"an earlier release started {self.reference}, and kept too little of it"
            raise ClusterError(message, hint="launcher up")
        if store.site_root and not store.exists():
            raise ClusterError(f"the folder of {self.reference} is gone: {store.location}")
        self.given = plan.given
        self.origin = plan.origin
        root = store.site_root
        self.host: Host = root.host if root else HERE
        self.root = root.path if root else None
        self.revision = store.first_revision()
        self.kept_workdir = store.kept_workdir(self.revision.code)
        self._cluster = store.cluster
        # An update keeps its files until its job starts, and its lock for good.
        self._last_update = [ClusterFolder(each.parent) for each in store.queued_updates()[-1:]]

    def lock(self) -> Lock | None:
        file = self._find(self._cluster.lock)
        if not file:
            return None
        return parse_versioned(self.host.check_output('cat "$1"', file), str(file), Lock, VERSION)

    def frozen_code(self) -> bytes | None:
        file = self._find(self._cluster.frozen_code)
        return self.host.check_output('cat "$1"', file) if file else None

    def snapshot_pieces(self) -> Path | None:
        """Returns the list of its snapshot's pieces, if the site has them all undamaged."""
        if not self.root:
            return None
        file = self._find(self._cluster.snapshot_pieces)
        script = paths.shell_code("site/snapshot.sh") + 'has_sound_pieces "$@"'
        return file if file and not self.host.shell(script, self.root, file).code else None

    def download_snapshot(self, folder: Path) -> bool:
        """Unpacks its snapshot into a new folder here. Returns False if the site has lost that."""
        pieces = self.snapshot_pieces()
        if not (pieces and self.root):
            return False
        script = paths.shell_code("site/snapshot.sh") + 'cat_pieces "$@"'
        folder.mkdir()
        with step(f"Fetching the project of {self.reference}"), tempfile.TemporaryFile() as archive:
            archive.writelines(self.host.stream(script, self.root, pieces))
            archive.seek(0)
            return not subprocess.run(["tar", "-xzf", "-", "-C", folder], stdin=archive).returncode

    def require_resumable(self, has_ended: bool, is_copied: bool) -> None:
        """`is_copied` says whether the new run gets a copy of its working folder."""
        if not self.plan.command:
            raise ConfigError(f"{self.reference} had no command to resume", hint="no --resume")
        if not has_ended:
            message = f"{self.reference} has not ended, so its results may still change"
            raise ClusterError(message, hint=f"launcher wait {self.reference}")
        if self.plan.snapshot and not is_copied:
            message = f"{self.reference} ran in a copy of its folder, which has some of its results"
            raise ConfigError(message, hint="--snapshot, so that the new run has a copy for them")

    def _find(self, own: Path) -> Path | None:
        """Returns the newest version of a file of the cluster's folder, if there is any."""
        places = [*(update.path / own.name for update in self._last_update), own]
        found = self.host.stat(*places)
        return next((place for place in places if place in found), None)
