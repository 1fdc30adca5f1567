"""Runs independent steps side by side."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
