"""Writes reproducible tar files, with fixed times and owners and a fixed order of members."""

from __future__ import annotations

import hashlib
import io
import os
import stat
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from launcher.errors import BuildError, last_lines
from launcher.util.hashing import CHUNK
from launcher.util.progress import Advance

EPOCH = 315532800  # 1980: zip files, and so Ray's runtime environments, refuse earlier times
_PAGE = 4096


@dataclass(frozen=True)
class Text:
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class Link:
    destination: str


@dataclass(frozen=True)
class Folder:
    mode: int = 0o755
    uid: int = 0
    gid: int = 0


# Maps each name in an archive to a file on disk, or to a file, link or folder to generate.
Entries = dict[str, Path | Text | Link | Folder]


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


class HashingSink:
    """Hashes what is written to it, and passes that on to `stream` if there is one."""

    def __init__(self, stream: Sink | None = None) -> None:
        self._stream = stream
        self._digest = hashlib.sha256()

    def write(self, data: bytes, /) -> None:
        self._digest.update(data)
        if self._stream:
            self._stream.write(data)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()


class Tarball:
    """Writes a tar file to a stream. conda-pack calls `add` and `add_bytes`."""

    def __init__(self, stream: Sink, dates_sources: bool = False) -> None:
        """With `dates_sources`, each Python file gets the time that `source_time` gives it."""
        self._stream = stream
        self._dates_sources = dates_sources
        self.unpacked_size = 0  # in whole pages, as a ramdisk counts

    def add(self, source: str | Path, target: str) -> None:
        status = os.lstat(source)
        if stat.S_ISLNK(status.st_mode):
            self.add_link(target, os.readlink(source))
        elif stat.S_ISDIR(status.st_mode):
            self.add_folder(target)
        elif target.endswith(".py"):
            self.add_bytes(source, Path(source).read_bytes(), target)
        else:
            with open(source, "rb") as file:
                self.add_stream(target, file, status.st_size, normalized_mode(status.st_mode))

    def add_all(self, entries: Entries, advance: Advance = lambda _: None) -> None:
        """Adds the entries in order of their names, with every folder above them."""
        with_parents: Entries = dict.fromkeys(folders_above(entries), Folder())
        with_parents.update(entries)
        for name in sorted(with_parents, key=lambda name: os.fsencode(name).split(b"/")):
            entry = with_parents[name]
            if isinstance(entry, Path):
                self.add(entry, name)
                advance(entry.lstat().st_size)
            elif isinstance(entry, Text):
                self.add_file(name, entry.text.encode(), entry.mode)
            elif isinstance(entry, Link):
                self.add_link(name, entry.destination)
            else:
                self._header(name, tarfile.DIRTYPE, entry.mode, uid=entry.uid, gid=entry.gid)

    def add_bytes(self, source: str | Path, data: bytes, target: str) -> None:
        self.add_file(target, data, normalized_mode(os.stat(source).st_mode))

    def add_file(self, target: str, data: bytes, mode: int = 0o644) -> None:
        mtime = source_time(data) if self._dates_sources and target.endswith(".py") else EPOCH
        self.add_stream(target, io.BytesIO(data), len(data), mode, mtime)

    def add_folder(self, target: str, mode: int = 0o755) -> None:
        self._header(target, tarfile.DIRTYPE, mode)

    def add_link(self, target: str, destination: str) -> None:
        self._header(target, tarfile.SYMTYPE, 0o777, linkname=destination)

    def add_hard_link(self, target: str, original: str) -> None:
        self._header(target, tarfile.LNKTYPE, 0o644, linkname=original)

    def finish(self) -> None:
        self._stream.write(bytes(2 * tarfile.BLOCKSIZE))

    def add_stream(
        self, target: str, file: IO[bytes], size: int, mode: int, mtime: int = EPOCH
    ) -> None:
        self.begin_file(target, size, mode, mtime)
        while chunk := file.read(CHUNK):
            self.write(chunk)
        self.write(padding(size))

    def begin_file(self, target: str, size: int, mode: int, mtime: int = EPOCH) -> None:
        """Writes a file's header. Its contents and its `padding` must follow."""
        self._header(target, tarfile.REGTYPE, mode, size=size, mtime=mtime)
        self.unpacked_size += in_pages(size)

    def write(self, data: bytes) -> None:
        self._stream.write(data)

    def _header(self, target: str, kind: bytes, mode: int, **fields: int | str) -> None:
        info = tarfile.TarInfo(target)
        info.type = kind
        info.mode = mode
        info.mtime = EPOCH
        for name, value in fields.items():
            setattr(info, name, value)
        self._stream.write(info.tobuf(tarfile.GNU_FORMAT, "utf-8"))


@contextmanager
def compressing(
    argv: Sequence[str | Path], product: Path, stdout: IO[bytes] | None = None
) -> Iterator[Tarball]:
    """Like `piped_into`, and finishes the tarball after the block."""
    with piped_into(argv, product, stdout) as tarball:
        yield tarball
        tarball.finish()


@contextmanager
def piped_into(
    argv: Sequence[str | Path], product: Path, stdout: IO[bytes] | None = None
) -> Iterator[Tarball]:
    """Yields a tarball that is piped into the command `argv`.

    Raises BuildError if the command fails. `product` is the file that the error names.
    """
    with tempfile.TemporaryFile() as messages:
        compressor = subprocess.Popen(
            argv, env={}, stdin=subprocess.PIPE, stdout=stdout or messages, stderr=messages
        )
        assert compressor.stdin
        try:
            with suppress(BrokenPipeError):  # the compressor's own error is raised below
                yield Tarball(compressor.stdin, dates_sources=True)
        except BaseException:
            compressor.kill()
            raise
        finally:
            compressor.communicate()
        if compressor.returncode:
            messages.seek(0)
            detail = last_lines(messages.read().decode(errors="replace"))
            raise BuildError(f"cannot write {product}", detail=detail)


def folders_above(names: Iterable[str]) -> list[str]:
    """Returns every folder that is above one of `names`, parents before their children."""
    folders = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return sorted(folders)


def source_time(code: bytes) -> int:
    """Returns a time between 1980 and 2014 that depends on a Python file's text alone.

    Caches such as numba's outlive an artifact, and know a file by its path, time and size.
    """
    return EPOCH + zlib.crc32(code) % 2**30


def padding(size: int) -> bytes:
    """Returns the zeros that follow a file of this size in a tar."""
    return bytes(-size % tarfile.BLOCKSIZE)


def in_pages(size: int) -> int:
    """Rounds a size up to a whole number of memory pages."""
    return size + -size % _PAGE


def normalized_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644
