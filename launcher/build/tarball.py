"""Tar files whose bytes depend on the names and contents of their members alone."""

from __future__ import annotations

import io
import os
import stat
import tarfile
from pathlib import Path
from typing import IO

from launcher.build.digests import CHUNK

EPOCH = 315532800  # 1980: zip files, and so Ray's runtime environments, refuse earlier times
_PAGE = 4096


class Tarball:
    """Writes to a stream. `add` and `add_bytes` are what conda-pack asks of an archive."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.unpacked_size = 0  # in whole pages, as a ramdisk counts

    def add(self, source: str | Path, target: str) -> None:
        status = os.lstat(source)
        if stat.S_ISLNK(status.st_mode):
            self.add_link(target, os.readlink(source))
        elif stat.S_ISDIR(status.st_mode):
            self.add_folder(target)
        else:
            with open(source, "rb") as file:
                self._add_stream(target, file, status.st_size, _plain_mode(status.st_mode))

    def add_bytes(self, source: str | Path, data: bytes, target: str) -> None:
        self.add_file(target, data, _plain_mode(os.stat(source).st_mode))

    def add_file(self, target: str, data: bytes, mode: int = 0o644) -> None:
        self._add_stream(target, io.BytesIO(data), len(data), mode)

    def add_folder(self, target: str, mode: int = 0o755) -> None:
        self._header(target, tarfile.DIRTYPE, mode)

    def add_link(self, target: str, destination: str) -> None:
        self._header(target, tarfile.SYMTYPE, 0o777, destination=destination)

    def finish(self) -> None:
        self._stream.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add_stream(self, target: str, file: IO[bytes], size: int, mode: int) -> None:
        self._header(target, tarfile.REGTYPE, mode, size)
        while chunk := file.read(CHUNK):
            self._stream.write(chunk)
        self._stream.write(bytes(-size % tarfile.BLOCKSIZE))
        self.unpacked_size += in_pages(size)

    def _header(
        self, target: str, kind: bytes, mode: int, size: int = 0, destination: str = ""
    ) -> None:
        info = tarfile.TarInfo(target)
        info.type, info.mode, info.size, info.linkname = kind, mode, size, destination
        info.mtime = EPOCH
        self._stream.write(info.tobuf(tarfile.GNU_FORMAT, "utf-8"))


def in_pages(size: int) -> int:
    return size + -size % _PAGE


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644
