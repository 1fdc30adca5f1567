"""Copies Ray's logs to persistent storage while they grow."""

from __future__ import annotations

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

_INTERVAL_SECONDS = 20


class LogCopy:
    """Mirrors the folder `source` in `target`. With no target, it does nothing."""

    def __init__(self, source: Path, target: Path | None) -> None:
        self._source = source
        self._target = target
        self._copied: dict[Path, tuple[int, int]] = {}  # inode and length
        self._lock = threading.Lock()

    def start(self) -> None:
        def copy_periodically() -> None:
            while not threading.Event().wait(_INTERVAL_SECONDS):
                self.copy_new()

        threading.Thread(target=copy_periodically, daemon=True).start()

    def copy_new(self) -> None:
        """Copies what has been written since the last call."""
        if not self._target:
            return
        with self._lock:
            for folder, _, names in os.walk(self._source):
                for name in names:
                    # A log may be rotated away, and a full disk must not end the job.
                    with suppress(OSError):
                        self._append(Path(folder, name))

    def _append(self, path: Path) -> None:
        status = path.stat()
        inode, length = self._copied.get(path, (status.st_ino, 0))
        if inode != status.st_ino or status.st_size < length:
            length = 0
        if status.st_size == length:  # most logs are empty, and shared storage is slow
            return
        assert self._target
        target = self._target / path.relative_to(self._source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, target.open("r+b" if length else "wb") as copy:
            source.seek(length)
            copy.seek(length)
            shutil.copyfileobj(source, copy)
            self._copied[path] = (status.st_ino, source.tell())
