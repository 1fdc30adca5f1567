"""What a head pod and a worker pod both need."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from typing import Callable

from ..protocol.worker_logs import WorkerLogs
from ..ray.log_copy import WORKERS_LIMIT

SIGNALLED = "its pod was deleted, evicted or preempted"


class FileTail:
    """Follows a growing file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> bytes:
        """Returns up to 1 MiB of what has been appended since the last call."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(1 << 20)
            self._offset += len(data)
            return data
        return b""


class WorkerOutputRelay:
    """Passes on what Ray's workers print in this pod, so that the head can keep it."""

    def __init__(self, folder: Path, node: str, send: Callable[[bytes], None]) -> None:
        self._logs = WorkerLogs(folder, node)
        self._send = send
        self._room = WORKERS_LIMIT
        self._lock = threading.Lock()

    def send_new(self) -> None:
        with self._lock:
            if self._room <= 0:
                return
            for text in self._logs.new_output():
                self._send(text)
                self._room -= len(text)
                if self._room <= 0:
                    self._send(b"\n[launcher left out the rest of this node's worker logs]\n")
                    return
