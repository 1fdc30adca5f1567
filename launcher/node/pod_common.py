"""What a head pod and a worker pod both need."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path
from typing import Callable

SIGNALLED = "its pod was deleted, evicted or preempted"


class FileTail:
    """What has been added to a file since the last look."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def more(self) -> bytes:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(1 << 20)
            self._offset += len(data)
            return data
        return b""


def every(seconds: float, step: Callable[[], object]) -> None:
    def repeat() -> None:
        pause = seconds
        while not threading.Event().wait(pause):
            try:
                step()
                pause = seconds
            except OSError:
                pause = 3

    threading.Thread(target=repeat, daemon=True).start()
