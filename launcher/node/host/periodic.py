"""Work that an agent repeats for as long as it runs."""

from __future__ import annotations

import threading
from typing import Callable


def every(seconds: float, step: Callable[[], object]) -> None:
    """Calls `step` periodically in a thread. After an OSError, it retries in three seconds."""

    def repeat() -> None:
        pause = seconds
        while not threading.Event().wait(pause):
            try:
                step()
                pause = seconds
            except OSError:
                pause = 3

    threading.Thread(target=repeat, daemon=True).start()
