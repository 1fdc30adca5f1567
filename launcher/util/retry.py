"""Backoff for polling, and retries of a connection that has worked before."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from launcher.errors import TransientError
from launcher.util.progress import log

T = TypeVar("T")
_SECONDS = 90


def backoff(first: float, factor: float, longest: float) -> Iterator[float]:
    """Endless pauses in seconds, each `factor` times the one before, up to `longest`."""
    pause = first
    while True:
        yield min(pause, longest)
        pause = min(pause * factor, longest)


def polling(pauses: Iterable[float], seconds: float = math.inf) -> Iterator[None]:
    """Yields at once and then after each pause, until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    yield
    for pause in pauses:
        if time.monotonic() >= deadline:
            return
        time.sleep(pause)
        yield


class Retrying:
    def __init__(self, peer: str, has_worked: Callable[[], bool]) -> None:
        self._peer, self._has_worked = peer, has_worked
        self._waiting = threading.local()
        self.on_break: Callable[[], None] = lambda: None  # raises if there is nothing to wait for

    @property
    def is_patient(self) -> bool:
        return bool(getattr(self._waiting, "ever", False))

    def retry(self, action: Callable[[], T]) -> T:
        breaks, give_up = 0, 0.0
        while True:
            try:
                result = action()
            except TransientError:
                give_up = give_up or time.monotonic() + _SECONDS
                late = time.monotonic() > give_up and not self.is_patient
                if late or not self._has_worked():
                    raise
                self.on_break()
                if not breaks:
                    log.warning("lost the connection to %s; trying again", self._peer)
                time.sleep(min(0.25 * 2 ** min(breaks, 7), 30) if breaks else 0)
                breaks += 1
            else:
                if breaks:
                    log.info("Connected again")
                return result

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """In this block, it never gives up."""
        before, self._waiting.ever = self.is_patient, True
        try:
            yield
        finally:
            self._waiting.ever = before
