"""Carries one of the command's output streams to its log."""

from __future__ import annotations

import os
import select
import threading
from contextlib import suppress
from pathlib import Path

# As much as a pipe can be made to hold, so that one read empties it.
_LARGEST_PIPE = 1 << 20


class OutputPipe:
    """A pipe whose contents are appended to a file.

    Given the file itself, a command would erase it by writing to /dev/stdout or /dev/stderr.
    """

    def __init__(self, log: Path) -> None:
        self._reader, writer = os.pipe()
        os.set_blocking(self._reader, False)
        self.writer = open(writer, "wb")  # noqa: SIM115 (the caller closes it)
        self._file = log.open("ab", buffering=0)
        self._lock = threading.Lock()
        threading.Thread(target=self._copy_until_closed, daemon=True).start()

    def flush(self) -> bool:
        """Copies what the pipe holds now. Returns False once every writer has closed it."""
        with self._lock:
            try:
                data = os.read(self._reader, _LARGEST_PIPE)
            except BlockingIOError:
                return True
            rest = memoryview(data)
            with suppress(OSError):  # a full disk costs the output, and not the job
                while rest:
                    rest = rest[self._file.write(rest) :]
            return bool(data)

    def _copy_until_closed(self) -> None:
        readable = select.poll()
        readable.register(self._reader, select.POLLIN)
        while readable.poll() and self.flush():
            pass
