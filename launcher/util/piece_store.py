"""A folder of pieces on this machine, each named by its hash."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launcher.util.hashing import remember, sha256_of
from launcher.util.pieces import Piece, Span, read_spans


@dataclass(frozen=True)
class PieceStore:
    """A piece gets its name only once it is whole, and is checked against that when it is used.

    So writers need no lock, and one that is killed leaves nothing that another would trust.
    """

    folder: Path
    cache: Path  # where hashes are remembered

    def has(self, pieces: Sequence[Piece]) -> bool:
        """Returns whether all the pieces are here and undamaged."""
        return all(self.is_sound(piece.sha256) for piece in pieces)

    def read(self, sha256: str) -> bytes:
        return (self.folder / sha256).read_bytes()

    def add(self, data: bytes) -> Piece:
        return self._add_chunks([data])

    def add_span(self, span: Span) -> Piece:
        return self._add_chunks(read_spans([span]))

    def link_from(self, other: PieceStore, piece: Piece) -> bool:
        """Shares the file of another store's piece. Returns False if that cannot be done."""
        if not other.has([piece]):
            return False
        with self.draft() as path:
            try:
                os.link(other.folder / piece.sha256, path)
            except OSError:  # another file system, or one such as BeeGFS
                return False
            path.replace(self.folder / piece.sha256)
        for store in (self, other):  # linking counts as a change
            remember(store.folder / piece.sha256, piece.sha256, store.cache)
        return True

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yields a temporary path in the store. `keep` makes a piece of the file."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder / f".{secrets.token_hex(8)}.partial"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def keep(self, draft: Path, sha256: str = "") -> Piece:
        piece = Piece(sha256 or sha256_of(draft), draft.stat().st_size)
        if not self.is_sound(piece.sha256):
            draft.replace(self.folder / piece.sha256)
            remember(self.folder / piece.sha256, piece.sha256, self.cache)
        return piece

    def _add_chunks(self, chunks: Iterable[bytes]) -> Piece:
        digest = hashlib.sha256()
        with self.draft() as path:
            with path.open("wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            return self.keep(path, digest.hexdigest())

    def is_sound(self, name: str) -> bool:
        path = self.folder / name
        return name.isalnum() and os.path.isfile(path) and sha256_of(path, self.cache) == name
