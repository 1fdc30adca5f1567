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
from ..protocol.pod_state import key_of
from ..protocol.worker_logs import WORKER_OUTPUT

CAPACITY = 950_000  # a ConfigMap holds 1 MiB
_MAX_READ_BYTES = 32 << 20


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


def packed_results(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """Returns the patch that saves the smallest files that fit, and the names of the others."""
    buffer = io.BytesIO()
    lost = []
    room = CAPACITY
    files = sorted((f.stat().st_size, f) for f in folder.rglob("*") if f.is_file())
    with tarfile.open(fileobj=buffer, mode="w:gz", dereference=True) as tar:
        for size, file in files:
            cost = 200 + (len(gzip.compress(file.read_bytes(), 6)) if size < 20 * room else size)
            if cost > room:
                lost.append(str(file.relative_to(folder)))
            else:
                tar.add(file, str(file.relative_to(folder)))
                room -= cost
    packed = {RESULTS: base64.b64encode(buffer.getvalue()).decode()} if files else {}
    return {"binaryData": packed}, lost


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
