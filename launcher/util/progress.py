"""Progress goes to the `launcher` logger. The command line adds bars when it has a terminal."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("launcher")
_bars = False
_shown: list[Progress] = []


def use_bars(enabled: bool) -> None:
    global _bars
    _bars = enabled


@contextmanager
def step(description: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Announces slow work, and yields a function that counts the bytes done."""
    if not _bars:
        log.info(description)
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    columns = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)]
    if total_bytes:
        columns += [progress.BarColumn(), progress.DownloadColumn(binary_units=True)]
    columns.append(progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total_bytes)
        _shown.append(bar)
        try:
            yield lambda done: bar.advance(task, done)
        finally:
            _shown.remove(bar)
    log.info(description)


@contextmanager
def paused_bars() -> Iterator[None]:
    """Leaves the terminal to a program that may ask something."""
    for bar in _shown:
        bar.stop()
    try:
        yield
    finally:
        for bar in _shown:
            bar.start()
