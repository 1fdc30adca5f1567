"""A large file as a list of pieces, each named by its hash, so that two files can share most."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Annotated, Literal, NamedTuple

import msgspec

from launcher.util.hashing import CHUNK

FOLDER = "pieces"  # of a store, both in the cache and in a site's folder
# Threads take turns at Python's lock after each chunk, so chunks are large.
_BUFFER = 16 << 20


class Piece(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run of an artifact's bytes, which is built, sent and verified by itself.

    Attributes:
        sha256: Its SHA-256, in hexadecimal.
        size: Its size, in bytes.
        holds: In a tarball, `members` for whole members of the tar, or `slice` for a part of one
            large file. It is empty for the rest, such as the header of that file.
        file: The path of the file that a slice belongs to.
        offset: Where the slice begins in that file.
        executable: Whether that file is executable.
    """

    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    holds: Literal["", "members", "slice"] = ""
    file: str = ""
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    executable: bool = False


class Span(NamedTuple):
    """`size` bytes of the file at `path`, from `start`."""

    path: Path
    start: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> Span:
        return cls(path, 0, path.stat().st_size)


def spans_in_store(pieces: Sequence[Piece], store: Path) -> list[Span]:
    return [Span(store / piece.sha256, 0, piece.size) for piece in pieces]


def spans_in_file(pieces: Sequence[Piece], file: Path) -> list[Span]:
    spans = []
    start = 0
    for piece in pieces:
        spans.append(Span(file, start, piece.size))
        start += piece.size
    return spans


def within(spans: Sequence[Span], offset: int, limit: int) -> Iterator[Span]:
    """Yields the spans of at most `limit` bytes from `offset`, counted as if they were one file."""
    for span in spans:
        size = min(span.size - offset, limit)
        if size > 0:
            yield Span(span.path, span.start + offset, size)
            limit -= size
        offset = max(offset - span.size, 0)


def read_spans(spans: Sequence[Span] | Iterator[Span]) -> Iterator[bytes]:
    """Yields the bytes of the spans in chunks. Raises OSError if a file is too short."""
    for span in spans:
        with span.path.open("rb", buffering=0) as file:
            file.seek(span.start)
            left = span.size
            while left:
                chunk = file.read(min(CHUNK, left))
                if not chunk:
                    raise _cut_off(span)
                left -= len(chunk)
                yield chunk


def concatenate(
    spans: Sequence[Span], target: Path | None, advance: Callable[[int], None] = lambda _: None
) -> str:
    """Returns the SHA-256 of the spans as one file, and writes that to `target` if there is one."""
    digest = hashlib.sha256()
    with target.open("wb") if target else nullcontext() as file:
        Pump(file).run(spans, digest.update, advance)
    return digest.hexdigest()


class Pump:
    """Reads spans once, both for a hash and for a file, which another thread writes meanwhile."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        # Allocating anew for each chunk would cost as much as reading it.
        self._buffers = itertools.cycle([memoryview(bytearray(_BUFFER)) for _ in range(2)])

    def run(
        self,
        spans: Sequence[Span],
        update_hash: Callable[[memoryview], None],
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        with ThreadPoolExecutor(1) as pool:
            writing = None
            for chunk in self._chunks(spans):
                if writing:
                    writing.result()  # which frees the other buffer
                writing = pool.submit(self._file.write, chunk) if self._file else None
                update_hash(chunk)
                advance(len(chunk))
            if writing:
                writing.result()
        if self._file:
            self._file.flush()

    def _chunks(self, spans: Sequence[Span]) -> Iterator[memoryview]:
        for span in spans:
            with span.path.open("rb") as file:
                file.seek(span.start)
                for done in range(0, span.size, _BUFFER):
                    chunk = next(self._buffers)[: min(_BUFFER, span.size - done)]
                    if file.readinto(chunk) < len(chunk):
                        raise _cut_off(span)
                    yield chunk


def _cut_off(span: Span) -> OSError:
    return OSError(f"{os.fsdecode(span.path)} has become shorter while it was being read")
