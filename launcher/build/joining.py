"""Joins an artifact's pieces into its file and its hash, and can begin before they are known."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from launcher.util.piece_store import PieceStore
from launcher.util.pieces import Piece, Pump, spans_in_store


class Joiner:
    """Hashes pieces as one file, and writes them to `file` if there is one.

    That takes most of a small rebuild. So while the packages are being installed, it works through
    the pieces of an earlier build, and then keeps as much of that work as the new build shares.
    """

    def __init__(self, store: PieceStore, file: IO[bytes] | None) -> None:
        self._store = store
        self._file = file
        self._pump = Pump(file)
        self._joined: list[Piece] = []
        self._digests = [hashlib.sha256()]  # before the first piece, and after each
        self._is_guessing = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def guess(self, pieces: Sequence[Piece]) -> None:
        self._is_guessing.set()
        self._pool.submit(self._work_ahead, pieces)

    def stop_guessing(self) -> None:
        self._is_guessing.clear()
        self._pool.shutdown()

    def finish(self, pieces: Sequence[Piece], advance: Callable[[int], None]) -> str:
        """Returns the SHA-256 of `pieces`. The guess has no effect on that, or on the file."""
        self.stop_guessing()
        pairs = zip(self._joined, pieces, strict=False)
        differing = (n for n, (old, new) in enumerate(pairs) if old.sha256 != new.sha256)
        shared = next(differing, min(len(self._joined), len(pieces)))
        size = sum(piece.size for piece in pieces[:shared])
        advance(size)
        if self._file:
            self._file.seek(size)
            self._file.truncate()
        digest = self._digests[shared]
        self._pump.run(spans_in_store(pieces[shared:], self._store.folder), digest.update, advance)
        return digest.hexdigest()

    def _work_ahead(self, pieces: Sequence[Piece]) -> None:
        with suppress(OSError):  # `finish` meets it again, if it matters
            for piece in pieces:
                if not self._is_guessing.is_set() or not self._store.has([piece]):
                    return
                digest = self._digests[-1].copy()
                self._pump.run(spans_in_store([piece], self._store.folder), digest.update)
                self._digests.append(digest)
                self._joined.append(piece)


@contextmanager
def joining(store: PieceStore, path: Path | None) -> Iterator[Joiner]:
    with ExitStack() as stack:
        joiner = Joiner(store, stack.enter_context(path.open("wb")) if path else None)
        stack.callback(joiner.stop_guessing)
        yield joiner
