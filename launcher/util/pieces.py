"""A large file as a list of pieces, each named by its hash, so that two files can share most."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from launcher.util.hashing import CHUNK
from launcher.util.progress import Advance

FOLDER = "pieces"  # of a store, both in the cache and in a site's folder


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
                    raise OSError(f"{span.path} has become shorter while it was being read")
                left -= len(chunk)
                yield chunk


def concatenate(
    spans: Sequence[Span], target: Path | None, advance: Advance = lambda _: None
) -> str:
    """Returns the SHA-256 of the spans as one file, and writes that to `target` if there is one."""
    digest = hashlib.sha256()
    with target.open("wb") if target else nullcontext() as file:
        for chunk in read_spans(spans):
            digest.update(chunk)
            if file:
                file.write(chunk)
            advance(len(chunk))
    return digest.hexdigest()
