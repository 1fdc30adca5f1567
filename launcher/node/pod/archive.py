"""Packs a head pod's logs and results into the little room that a ConfigMap has."""

from __future__ import annotations

import base64
import gzip
import io
import json
import os
import tarfile
from pathlib import Path
from typing import Any

from ..protocol.constants import USAGE_FILE
from ..protocol.folders import AttemptFolder
from ..protocol.pod_layout import OFFSETS, RESULTS
from ..protocol.pod_results import pulled_names
from ..protocol.pod_state import key_of
from ..protocol.worker_logs import WORKER_OUTPUT

CAPACITY = 950_000  # a ConfigMap holds 1 MiB
_MAX_READ_BYTES = 32 << 20
_BEST_COMPRESSION = 20
_ENTRY_BYTES = 200


def packed_logs(attempt: AttemptFolder, room: int, offsets: dict[str, int]) -> dict[str, Any]:
    """Returns the patch that saves the ends of all logs in `room` bytes.

    `offsets` are those of the logs that earlier attempts have saved.
    """
    packed = {}
    offsets = dict(offsets)
    parts = []
    for name, share in (("log", 0.15), (USAGE_FILE, 0.25), (WORKER_OUTPUT, 0.2)):
        paths = sorted(attempt.path.glob(f"nodes/*/{name}"))
        parts += [(path, share / len(paths)) for path in paths]
    parts += [(attempt.output_order, 0.05), (attempt.stderr, 0.4), (attempt.stdout, 1)]
    # Each gets no more than its share of what is left, and the last gets all of that.
    for path, share in parts:
        if path.exists():
            offsets[key_of(path)], data = compressed_end(path, int(room * share))
            packed[key_of(path)] = base64.b64encode(data).decode()
            room -= len(data)
    return {"data": {OFFSETS: json.dumps(offsets)}, "binaryData": packed}


def packed_results(files: dict[str, Path], all_or_none: bool) -> tuple[dict[str, Any], set[str]]:
    """Returns the patch that saves the smallest of a root's files that fit, and their names."""
    facts = {stored: path.stat() for stored, path in files.items()}
    names = pulled_names({stored: each.st_mtime for stored, each in facts.items()})
    buffer = io.BytesIO()
    packed = set()
    room = CAPACITY
    with tarfile.open(fileobj=buffer, mode="w:gz", dereference=True) as tar:
        for size, stored in sorted((each.st_size, stored) for stored, each in facts.items()):
            if size < _BEST_COMPRESSION * room:
                size = len(gzip.compress(files[stored].read_bytes(), 6))
            cost = size + _ENTRY_BYTES + len(names[stored])
            if cost <= room:
                tar.add(files[stored], names[stored])
                packed.add(stored)
                room -= cost
            elif all_or_none:
                packed.clear()
                break
    text = base64.b64encode(buffer.getvalue()).decode() if packed else None
    return {"binaryData": {RESULTS: text}}, packed


def compressed_end(path: Path, room: int) -> tuple[int, bytes]:
    """Compresses as much of a file's end as fits in `room`. Returns its offset and the data."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size - min(size, _MAX_READ_BYTES, room * 40))
        text = file.read(size - file.tell())
    packed = gzip.compress(text, 6)
    while len(packed) > room and text:
        text = text[len(text) - int(len(text) * room / len(packed) * 0.9) :]
        packed = gzip.compress(text, 6)
    return size - len(text), packed
