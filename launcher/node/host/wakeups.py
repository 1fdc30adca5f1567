"""Lets the main thread sleep for long, and yet act at once when something happens."""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress


class Wakeups:
    """A signal, the exit of a child, or a call of `wake` from any thread ends `sleep` early."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)

    def wake(self) -> None:
        with suppress(BlockingIOError):  # a full pipe wakes the sleeper too
            os.write(self._writer, b"\0")

    def sleep(self, seconds: float) -> None:
        if select.select([self._reader], [], [], seconds)[0]:
            os.read(self._reader, 4096)
