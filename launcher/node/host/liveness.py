"""Tells a frozen process from a job that its scheduler has suspended as a whole."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path

_LONGEST_STEP = 5.0
_BEAT_SECONDS = 0.5


class AwakeClock:
    """Counts the seconds for which this process has been running. It must be read often."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_read, _LONGEST_STEP)
        self._last_read = now
        return self._seconds


def start_heartbeat(file: Path) -> None:
    """Keeps touching a local file, by which watch-node.sh knows that the agent runs."""

    def beat() -> None:
        # Its own thread, so that a stalled shared file system does not look like a frozen agent.
        while True:
            with suppress(OSError):
                file.touch()
            time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
