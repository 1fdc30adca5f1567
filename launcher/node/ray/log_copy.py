"""Copies Ray's logs to persistent storage while they grow, within a limit."""

from __future__ import annotations

import fnmatch
import itertools
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol.constants import MIB
from ..protocol.worker_logs import FILE_LIMIT, LEFT_OUT, PATTERN

_INTERVAL_SECONDS = 20
_OUTPUT_INTERVAL_SECONDS = 5  # for what tasks print, which `logs --workers` follows
# There is no limit to the number of workers and jobs, so their logs share one allowance.
WORKERS_LIMIT = 64 * MIB
_OF_WORKERS = ("worker-", "python-core-", "io_worker-", "job-driver-", "runtime_env_setup-")
_GAP = b"\n[launcher left out the middle of this log]\n"


class _Copy(NamedTuple):
    inode: int
    length: int  # of the log, when it was copied
    size: int  # of the copy


class LogCopy:
    """Mirrors the folder `source` in `target`. With no target, it does nothing."""

    def __init__(self, source: Path, target: Path | None) -> None:
        self.source = source
        self._target = target
        self._copies: dict[Path, _Copy] = {}
        self._room_for_workers = WORKERS_LIMIT
        self._lock = threading.Lock()

    def start(self) -> None:
        def copy_periodically() -> None:
            for seconds in itertools.count(_OUTPUT_INTERVAL_SECONDS, _OUTPUT_INTERVAL_SECONDS):
                threading.Event().wait(_OUTPUT_INTERVAL_SECONDS)
                self.copy_new(PATTERN if seconds % _INTERVAL_SECONDS else "*")

        threading.Thread(target=copy_periodically, daemon=True).start()

    def copy_new(self, pattern: str = "*") -> None:
        """Copies what has been written since the last call, to the logs whose names match."""
        if not self._target:
            return
        with self._lock:
            for folder, _, names in os.walk(self.source):
                for name in fnmatch.filter(names, pattern):
                    # A log may be rotated away, and a full disk must not end the job.
                    with suppress(OSError):
                        self._update(Path(folder, name), self._target)

    def _update(self, path: Path, target: Path) -> None:
        status = path.stat()
        old = self._copies.get(path, _Copy(status.st_ino, 0, 0))
        # Most logs are empty, and shared storage is slow.
        if (old.inode, old.length) == (status.st_ino, status.st_size):
            return
        is_workers = path.name.startswith(_OF_WORKERS)
        limit = min(FILE_LIMIT, old.size + self._room_for_workers) if is_workers else FILE_LIMIT
        if status.st_size > limit and limit < 4 * len(_GAP):
            (target / LEFT_OUT).touch()
            return
        was_rotated = old.inode != status.st_ino or status.st_size < old.length
        start = 0 if was_rotated else old.length
        copy = target / path.relative_to(self.source)
        size = _copy_ends(path, copy, start, status.st_size, limit)
        self._copies[path] = _Copy(status.st_ino, status.st_size, size)
        if is_workers:
            self._room_for_workers -= size - old.size


def _copy_ends(path: Path, target: Path, start: int, end: int, limit: int) -> int:
    """Brings a copy that is right up to `start` up to `end`, and returns its size.

    Of a log that is over `limit`, it keeps the beginning and the end.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as source, target.open("r+b" if start else "wb") as copy:
        if start > limit // 4 and (end > limit or copy.seek(0, os.SEEK_END) != start):
            start = limit // 4
        source.seek(start)
        copy.seek(start)
        if end > limit:
            copy.write(source.read(limit // 4 - start) + _GAP)
            source.seek(end - (limit - copy.tell()))
        copy.write(source.read(end - source.tell()))
        return copy.truncate()
