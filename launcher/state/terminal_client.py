"""Joins this process's terminal to a pseudo-terminal on a node."""

from __future__ import annotations

import os
import select
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from launcher.node.protocol.schema import TerminalRequest
from launcher.node.protocol.wire import CHUNK, Link
from launcher.state.head_client import RemoteCommand

_USUAL_SIZE = (24, 80)
_POLL_SECONDS = 0.1


def run_on_terminal(
    link: Link,
    argv: Sequence[str],
    is_shell: bool,
    stdin: int | None,
    stdout: BinaryIO,
    code: str = "",
) -> int | None:
    """Returns the command's exit code, or None if the connection was lost."""
    size = _size_of(stdin)
    request: TerminalRequest = {
        "argv": list(argv),
        "is_shell": is_shell,
        "term": os.environ.get("TERM") or "dumb",
        "size": size,
    }
    command = RemoteCommand(link, do="terminal", code=code, **request)
    has_ended = threading.Event()
    with _raw_mode(stdin):
        keys = _read_keys(link, stdin, size, has_ended)
        typist = threading.Thread(target=command.send_input, args=(keys,))
        typist.start()
        try:
            return command.copy_output(stdout, stdout)
        finally:
            # It must be gone before the caller reads the terminal again.
            has_ended.set()
            command.close()
            typist.join()


@contextmanager
def _raw_mode(stdin: int | None) -> Iterator[None]:
    """Passes every key on, so that Ctrl-C and Ctrl-Z act on the node and not here."""
    if stdin is None or not os.isatty(stdin):
        yield
        return
    before = termios.tcgetattr(stdin)
    tty.setraw(stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # the window may have been closed
            termios.tcsetattr(stdin, termios.TCSADRAIN, before)


def _read_keys(
    link: Link, stdin: int | None, size: tuple[int, int], has_ended: threading.Event
) -> Iterator[bytes]:
    """Yields what is typed, and tells the node when the window's size changes.

    It polls the size, because only the main thread could handle SIGWINCH.
    """
    while stdin is not None and not has_ended.is_set():
        has_input = select.select([stdin], [], [], _POLL_SECONDS)[0]
        if _size_of(stdin) != size:
            size = _size_of(stdin)
            link.send_message(size=size)
        if has_input:
            chunk = os.read(stdin, CHUNK)
            if not chunk:
                return
            yield chunk


def _size_of(stdin: int | None) -> tuple[int, int]:
    """Returns the rows and the columns."""
    if stdin is not None:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(stdin)
            if rows and columns:
                return rows, columns
    return _USUAL_SIZE
