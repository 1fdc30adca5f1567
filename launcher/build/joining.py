"""Joins an artifact's pieces into its file and its hash, and can begin before they are known."""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from launcher.util.piece_store import PieceStore
from launcher.util.pieces import Piece
from launcher.util.progress import Advance
from launcher.util.units import MIB

# This thread has to wait for Python's lock after each window, so windows are large.
_WINDOW = 32 * MIB


class Joiner:
    """Hashes and writes pieces as one file.

    That takes most of a small rebuild. So while the packages are being installed, it does so with
    the pieces of an earlier build, and then keeps as much of that work as the new build shares.
    """

    def __init__(self, store: PieceStore) -> None:
        self._store = store
        self._hashed: list[str] = []
        self._written = 0  # how many of those are in the file
        self._digests = [hashlib.sha256()]  # before the first piece, and after each
        self._is_guessing = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def guess(self, pieces: Sequence[Piece], file: Path | None) -> None:
        """`file` must be the one that `join` gets."""
        self._is_guessing.set()
        self._pool.submit(self._work_ahead, pieces, file)

    def stop_guessing(self) -> None:
        self._is_guessing.clear()
        self._pool.shutdown()

    def join(self, pieces: Sequence[Piece], file: Path | None, advance: Advance) -> str:
        """Returns the SHA-256 of `pieces`, and writes them to `file`. A guess changes neither."""
        self.stop_guessing()
        pairs = zip(self._hashed, pieces, strict=False)
        differing = (number for number, (old, new) in enumerate(pairs) if old != new.sha256)
        shared = next(differing, min(len(self._hashed), len(pieces)))
        advance(sum(piece.size for piece in pieces[:shared]))
        digest = self._digests[shared].copy()
        with ThreadPoolExecutor(1) as pool:
            self._written = min(shared, self._written) if file and file.exists() else 0
            writing = pool.submit(self._write, pieces, file, lambda: True) if file else None
            for piece in pieces[shared:]:
                self._hash(piece, digest.update)
                advance(piece.size)
            if writing:
                writing.result()
        return digest.hexdigest()

    def _work_ahead(self, pieces: Sequence[Piece], file: Path | None) -> None:
        with suppress(OSError, ValueError):  # `join` meets it again, if it matters
            for piece in pieces:
                if not self._is_guessing.is_set() or not self._store.has([piece]):
                    return
                digest = self._digests[-1].copy()
                self._hash(piece, digest.update)
                self._digests.append(digest)
                self._hashed.append(piece.sha256)
            if file:
                self._write(pieces, file, self._is_guessing.is_set)

    def _hash(self, piece: Piece, update: Callable[[mmap.mmap], None]) -> None:
        with (self._store.folder / piece.sha256).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in range(0, size, _WINDOW):
                length = min(_WINDOW, size - start)
                with mmap.mmap(file.fileno(), length, offset=start, prot=mmap.PROT_READ) as window:
                    update(window)

    def _write(self, pieces: Sequence[Piece], path: Path, goes_on: Callable[[], bool]) -> None:
        """Writes the pieces that the file does not have yet."""
        with path.open("r+b" if self._written else "wb", buffering=0) as file:
            # This spares ext4 a reservation for each page. A failure does no harm, whereas
            # os.posix_fallocate would write the whole file twice where the call is not supported.
            size = ctypes.c_long(sum(piece.size for piece in pieces))
            ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_long(0), size)
            file.seek(sum(piece.size for piece in pieces[: self._written]))
            for piece in pieces[self._written :]:
                if not goes_on():
                    return
                with (self._store.folder / piece.sha256).open("rb") as source:
                    while os.sendfile(file.fileno(), source.fileno(), None, _WINDOW):
                        pass
                self._written += 1
            file.truncate()
