"""Keeps what was compiled and compressed for each package, for the next build that has it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from launcher.util.files import write_file
from launcher.util.piece_store import PieceStore
from launcher.util.pieces import FOLDER, Piece
from launcher.util.progress import log

T = TypeVar("T")
# Increase this with any change that builds different bytes from the same lock.
RECIPE = 5
KEYS = "piece-keys"


class Entry(msgspec.Struct, Generic[T], frozen=True):
    """What one step of a build made: its pieces, and whatever else the next step must know."""

    pieces: list[Piece]
    facts: T


class PieceCache(PieceStore):
    """The cache's own store of pieces, with entries that say which inputs gave which pieces."""

    def __init__(self, cache: Path) -> None:
        super().__init__(cache / FOLDER, cache)

    def entry(self, inputs: object, kind: type[Entry[T]], make: Callable[[], Entry[T]]) -> Entry[T]:
        """Returns the entry for `inputs`, which must hold all that `make` depends on."""
        key = hashlib.sha256(json.dumps([RECIPE, inputs]).encode()).hexdigest()
        # This file names the entry's own JSON first, and then its pieces, for `gc` to keep.
        listing = self.cache / KEYS / key
        with suppress(FileNotFoundError):
            names = listing.read_text("ascii", "replace").split()
            if names and self.is_sound(names[0]):
                own_key, text = self.read(names[0]).split(b"\n", 1)
                if own_key == key.encode():
                    found: Entry[T] = msgspec.convert(json.loads(text), kind)
                    if self.has(found.pieces):
                        os.utime(listing)  # tells `gc` that it is in use
                        return found
            log.warning("a damaged part of the build cache is being replaced")
        made = make()
        described = self.add(f"{key}\n{json.dumps(msgspec.to_builtins(made))}".encode())
        lines = [f"{piece.sha256}\n" for piece in (described, *made.pieces)]
        write_file(listing, "".join(lines).encode())
        return made
