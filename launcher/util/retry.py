"""Backoff for polling, and retries of a connection that has worked before."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

from launcher.errors import TransientError
from launcher.util.progress import log

T = TypeVar("T")
_GIVE_UP_SECONDS = 90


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
    """Retries calls to one peer while the connection to it is down.

    Attributes:
        on_break: Called before each retry. It raises if the peer is gone for good.
    """

    def __init__(self, peer: str, has_worked: Callable[[], bool]) -> None:
        self._peer = peer
        self._has_worked = has_worked
        self._thread = threading.local()
        self.on_break: Callable[[], None] = lambda: None

    @property
    def has_no_deadline(self) -> bool:
        """Whether this thread is inside `without_deadline`."""
        return bool(getattr(self._thread, "has_no_deadline", False))

    def retry(self, action: Callable[[], T]) -> T:
        """Calls `action`, and retries it with backoff while it raises TransientError.

        The error is raised 90 seconds after the first failure, or at once if the connection has
        never worked.
        """
        pauses = chain([0], backoff(0.5, 2, 30))
        deadline = None
        while True:
            try:
                result = action()
            except TransientError:
                is_late = deadline is not None and time.monotonic() > deadline
                if (is_late and not self.has_no_deadline) or not self._has_worked():
                    raise
                is_first_failure = deadline is None
                if is_first_failure:
                    deadline = time.monotonic() + _GIVE_UP_SECONDS
                self.on_break()
                if is_first_failure:
                    log.warning("lost the connection to %s; trying again", self._peer)
                time.sleep(next(pauses))
            else:
                if deadline is not None:
                    log.info("Connected again")
                return result

    @contextmanager
    def without_deadline(self) -> Iterator[None]:
        """Lifts the time limit of `retry` inside the block, for this thread only."""
        before = self.has_no_deadline
        self._thread.has_no_deadline = True
        try:
            yield
        finally:
            self._thread.has_no_deadline = before
