"""Copies Ray's logs to lasting storage while they grow."""

from __future__ import annotations

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

_INTERVAL = 20


class LogCopy:
    def __init__(self, source: Path, target: Path | None) -> None:
        self._source, self._target = source, target
        self._copied: dict[Path, tuple[int, int]] = {}  # inode and length
        self._lock = threading.Lock()

    def start(self) -> None:
        def keep_up() -> None:
            while not threading.Event().wait(_INTERVAL):
                self.catch_up()

        threading.Thread(target=keep_up, daemon=True).start()

    def catch_up(self) -> None:
        with self._lock:
            for folder, _, names in os.walk(self._source) if self._target else ():
                for name in names:
                    # A log may be rotated away, and a full disk must not end the job.
                    with suppress(OSError):
                        self._append(Path(folder, name))

    def _append(self, path: Path) -> None:
        status = path.stat()
        inode, length = self._copied.get(path, (status.st_ino, 0))
        if inode != status.st_ino or status.st_size < length:
            length = 0
        if status.st_size == length:  # most are empty, and cost a shared file system dearly
            return
        assert self._target
        target = self._target / path.relative_to(self._source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, target.open("r+b" if length else "wb") as copy:
            source.seek(length)
            copy.seek(length)
            shutil.copyfileobj(source, copy)
            self._copied[path] = (status.st_ino, source.tell())
