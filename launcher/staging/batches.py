"""Divides an artifact's pieces into the batches that a node's workers take. See pieces.sh."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from launcher.build.artifact import Manifest
from launcher.util.units import MIB

# Small pieces are merged up to this size, as each batch has to start its own programs.
_MERGED_SIZE = 3 * MIB


@dataclass
class _Batch:
    first: int
    holds: str
    offset: int
    file: str = ""
    mode: str = "-"
    count: int = 0
    size: int = 0


def batch_settings(manifest: Manifest) -> dict[str, list[str]]:
    """Returns the variables of node.env that describe the pieces."""
    pieces = manifest.pieces
    starts = list(itertools.accumulate((piece.size for piece in pieces), initial=0))
    batches: list[_Batch] = []
    for index, piece in enumerate(pieces):
        # What a node has no use for, such as a slice's header, is verified all the same.
        holds = "bytes" if manifest.format == "sif" else piece.holds or "other"
        if holds == "slice":
            mode = "+x" if piece.executable and not piece.offset else "-"
            batches.append(_Batch(index, holds, piece.offset, piece.file, mode))
        elif not (batches and _has_room(batches[-1], index, holds, piece.size)):
            batches.append(_Batch(index, holds, starts[index]))
        batches[-1].count += 1
        batches[-1].size += piece.size
    # Many small files take longest, and a long batch must not be the last to begin.
    batches.sort(key=lambda batch: (batch.holds != "members", -batch.size))
    return {
        "piece_hashes": [piece.sha256 for piece in pieces],
        "piece_starts": list(map(str, starts[:-1])),
        "piece_sizes": [str(piece.size) for piece in pieces],
        "batches": [f"{b.first} {b.count} {b.holds} {b.offset} {b.mode}" for b in batches],
        "batch_files": [batch.file for batch in batches],
    }


def _has_room(batch: _Batch, index: int, holds: str, size: int) -> bool:
    is_next = batch.holds == holds and batch.first + batch.count == index
    return is_next and batch.size + size <= _MERGED_SIZE
