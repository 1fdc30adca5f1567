"""What this machine remembers of the last time that it sent an input to one site."""

from __future__ import annotations

import marshal
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from launcher.inputs.scanning import InputFiles, Scan
from launcher.node.protocol.files import load
from launcher.node.protocol.inputs import Part
from launcher.util.files import write_file, write_json
from launcher.util.hashing import hash_entry, sha256_of

_ROWS_PER_CHUNK = 4096


class Row(NamedTuple):
    """One file, link or empty folder, as it was sent."""

    name: str
    stamp: str
    contents: str  # as in a `Tree`
    part: int  # the number of the part that has it


class LastUpload(msgspec.Struct, frozen=True):
    fingerprint: str = ""
    sha256: str = ""
    parts: list[Part] = []
    member_counts: list[int] = []  # of each part's piece
    stamps: dict[str, str] = {}  # of the pieces of large files, as the site had them
    rows_sha256: str = ""


class Memory:
    """Losing it costs only time: the files are read again, and more may be sent than needed."""

    def __init__(self, cache: Path, site: str, files: InputFiles) -> None:
        identity = ("input", socket.gethostname(), site, files.top, files.name)
        self._file = hash_entry(identity, cache)
        self._rows_file = self._file.with_suffix(".rows")
        self.lock_file = self._file.with_suffix(".lock")

    @cached_property
    def sender(self) -> str:
        """Marks unfinished work at the site, which only the holder of `lock_file` may touch."""
        file = self._file.with_suffix(".sender")
        if not file.exists():
            write_file(file, secrets.token_hex(8).encode())
        return file.read_text()

    def last(self) -> LastUpload:
        with suppress(OSError, msgspec.ValidationError):
            return msgspec.convert(load(self._file), LastUpload)
        return LastUpload()

    def known_hash(self, scan: Scan) -> str:
        """Returns the input's hash if no file has changed since it was sent, and otherwise ""."""
        last = self.last()
        with suppress(OSError):  # `gc` goes by their times
            os.utime(self._file)
            os.utime(self._rows_file)
        return last.sha256 if last.fingerprint == scan.fingerprint else ""

    def rows(self, last: LastUpload) -> Iterator[Row]:
        """Yields all the rows of that upload, or none: a missing one would keep a deleted file."""
        if self._rows_file.exists() and sha256_of(self._rows_file) == last.rows_sha256:
            with self._rows_file.open("rb") as file:
                while size := int.from_bytes(file.read(4), "big"):
                    yield from map(Row._make, marshal.loads(file.read(size)))

    def new_rows(self) -> RowWriter:
        return RowWriter(self._rows_file.with_suffix(".new-rows"))

    def save(self, upload: LastUpload, rows: RowWriter) -> None:
        rows.flush()
        rows_sha256 = sha256_of(rows.path.replace(self._rows_file))
        write_json(self._file, msgspec.structs.replace(upload, rows_sha256=rows_sha256))


class RowWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.write_bytes(b"")
        self._chunk: list[tuple[str, str, str, int]] = []

    def add(self, name: str, stamp: str, contents: str, part: int) -> None:
        self._chunk.append((name, stamp, contents, part))
        if len(self._chunk) == _ROWS_PER_CHUNK:
            self.flush()

    def flush(self) -> None:
        data = marshal.dumps(self._chunk)
        with self.path.open("ab") as file:
            file.write(len(data).to_bytes(4, "big") + data)
        self._chunk = []
