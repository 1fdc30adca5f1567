"""Reports progress to the `launcher` logger, and with progress bars if they are enabled."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int], None]  # moves a progress bar on by a number of bytes
log = logging.getLogger("launcher")
_SLOW_SECONDS = 3
_bars_enabled = False
_active_bars: list[Progress] = []


def use_bars(enabled: bool) -> None:
    """Turns progress bars on or off. The command line turns them on when it has a terminal."""
    global _bars_enabled
    _bars_enabled = enabled


@contextmanager
def step(description: str, total_bytes: int | None = None) -> Iterator[Advance]:
    """Reports a slow step, and yields a function that advances its bar by a number of bytes."""
    if not _bars_enabled:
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
        _active_bars.append(bar)
        try:
            yield lambda done: bar.advance(task, done)
        finally:
            _active_bars.remove(bar)
    log.info(description)


@contextmanager
def said_if_slow(description: str) -> Iterator[None]:
    """Reports a step that is mostly quick, once it has taken a few seconds."""
    timer = threading.Timer(_SLOW_SECONDS, log.info, [description])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def paused_bars() -> Iterator[None]:
    """Hides the progress bars inside the block, so that another program can prompt the user."""
    for bar in _active_bars:
        bar.stop()
    try:
        yield
    finally:
        for bar in _active_bars:
            bar.start()
