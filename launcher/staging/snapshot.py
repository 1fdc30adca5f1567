"""A copy of the working folder as it is now, for a site that cannot see it."""

from __future__ import annotations

import os
import secrets
import tarfile
import tempfile
from pathlib import Path

from launcher.build.file_listing import Listing
from launcher.hosts import Host, transfer
from launcher.util.progress import log


class Snapshot(Listing):
    """The files of a working folder that are sent to a site."""

    def send(self, host: Host, root: Path) -> Path:
        """Uploads the files as an archive under `root`, and returns its path on the host."""
        target = root / "incoming" / f"{secrets.token_hex(8)}.tar.gz"
        with tempfile.TemporaryDirectory(prefix="launcher-snapshot-") as work:
            archive = Path(work, "workdir.tar.gz")
            self.write(archive)
            transfer.upload(host, archive, target, Path(work), what=f"a copy of {self.folder}")
        return target

    def write(self, archive: Path) -> None:
        """Writes the files to `archive` as a gzipped tar."""
        with tarfile.open(archive, "w:gz", compresslevel=3) as tar:
            for name in self.names():
                path = self.folder / name
                if self._links_outside(path):
                    log.warning("%s is a link out of the folder; it is sent as a link", name)
                tar.add(path, str(name), recursive=False, filter=self._portable)

    def _links_outside(self, path: Path) -> bool:
        return path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(self.folder)

    def _portable(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """Makes folders writable, and makes absolute links within the folder relative."""
        if member.isdir():
            member.mode |= 0o700
        if member.issym() and Path(member.linkname).is_relative_to(self.folder):
            member.linkname = os.path.relpath(member.linkname, (self.folder / member.name).parent)
        return member
