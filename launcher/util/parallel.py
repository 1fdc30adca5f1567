"""Runs independent steps side by side."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 8  # a login node's cores are shared


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Returns the results in order. After a failure or an interrupt, no further item is begun."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # One more than the cores, as each thread also waits for a program to start or to read.
    pool = ThreadPoolExecutor(min(_MOST_THREADS, (cores or 1) + 1))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Pipeline:
    """Runs tasks in threads while the caller prepares the next. Use it in a `with` block.

    Few tasks wait at a time, which bounds the memory that their data takes. The first failure is
    raised in the caller's thread.
    """

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._most_unfinished = threads + 1
        self._unfinished: set[Future[object]] = set()

    def submit(self, task: Callable[..., object], *arguments: object) -> Future[object]:
        self._wait_until_at_most(self._most_unfinished - 1)
        future = self._pool.submit(task, *arguments)
        self._unfinished.add(future)
        return future

    def _wait_until_at_most(self, count: int) -> None:
        while len(self._unfinished) > count:
            finished, self._unfinished = wait(self._unfinished, return_when=FIRST_COMPLETED)
            for future in finished:
                future.result()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if not error_type:
                self._wait_until_at_most(0)
        finally:
            self._pool.shutdown(cancel_futures=True)
