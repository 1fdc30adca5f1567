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
    def send(self, host: Host, root: Path) -> Path:
        """Uploads it as an archive, and returns where that is."""
        target = root / "incoming" / f"{secrets.token_hex(8)}.tar.gz"
        with tempfile.TemporaryDirectory(prefix="launcher-snapshot-") as work:
            self.write(archive := Path(work, "workdir.tar.gz"))
            transfer.upload(host, archive, target, Path(work), what=f"a copy of {self.folder}")
        return target

    def write(self, archive: Path) -> None:
        with tarfile.open(archive, "w:gz", compresslevel=3) as tar:
            for name in self.names():
                path = self.folder / name
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(
                    self.folder
                ):
                    log.warning("%s is a link out of the folder; it is sent as a link", name)
                tar.add(path, str(name), recursive=False, filter=self._portable)

    def _portable(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode |= 0o700 if member.isdir() else 0
        if member.issym() and Path(member.linkname).is_relative_to(self.folder):
            member.linkname = os.path.relpath(member.linkname, (self.folder / member.name).parent)
        return member
