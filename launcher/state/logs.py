"""Follows a cluster's logs as they grow."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from launcher.node.protocol.attempt import Attempt
from launcher.state.store import ClusterStore, LogGap
from launcher.util.progress import log
from launcher.util.units import show_size

_CHUNK = 1 << 20
# For one attempt, the stream that each of its logs is copied to.
Sinks = Callable[[Attempt], Mapping[Path, BinaryIO]]


class LogFollower:
    """Copies the same logs of one attempt after another."""

    def __init__(self, store: ClusterStore, sinks: Sinks) -> None:
        self._store = store
        self._sinks = sinks
        self._attempt_number = 0
        self._tails: list[LogTail] = []

    def copy_new_output(self) -> None:
        while True:
            for tail in self._tails:
                tail.copy_new_output()
            if self._attempt_number == self._store.attempt_number:
                return
            self._attempt_number += 1
            sinks = self._sinks(self._store.at_attempt(self._attempt_number).attempt)
            self._tails = [LogTail(self._store, file, sink) for file, sink in sinks.items()]


class LogTail:
    """Copies what is added to one log, with no gap or repeat if the connection breaks."""

    def __init__(self, store: ClusterStore, file: Path, sink: BinaryIO) -> None:
        self._store = store
        self._file = file
        self._sink = sink
        self._offset = 0

    @property
    def has_output(self) -> bool:
        return self._offset > 0

    def copy_new_output(self) -> None:
        while chunk := self._next_chunk():
            self._sink.write(chunk)
            self._sink.flush()
            self._offset += len(chunk)
            if len(chunk) < _CHUNK:
                return

    def _next_chunk(self) -> bytes:
        try:
            return self._store.read_log(self._file, self._offset, _CHUNK)
        except LogGap as gap:
            lost = show_size(gap.offset - self._offset)
            log.warning("%s of %s were not kept; the end follows", lost, self._file.name)
            self._offset = gap.offset
            return self._next_chunk()


def last_line(store: ClusterStore, file: Path) -> str:
    """Returns the last line of a log that is not blank."""
    text = io.BytesIO()
    LogTail(store, file, text).copy_new_output()
    return text.getvalue().decode(errors="replace").strip().rpartition("\n")[2]
