"""Carries the command's two output streams to their logs, and notes how they took turns."""

from __future__ import annotations

import os
import select
import threading
from contextlib import suppress

from ..protocol.folders import AttemptFolder

# As much as a pipe can be made to hold, so that one read empties it.
_LARGEST_PIPE = 1 << 20


class CommandOutput:
    """Two pipes whose contents are appended to files. The caller closes `stdout` and `stderr`.

    Given the files themselves, a command would erase them by writing to /dev/stdout.
    """

    def __init__(self, attempt: AttemptFolder) -> None:
        pipes = [os.pipe(), os.pipe()]
        self.stdout, self.stderr = (os.fdopen(writer, "wb") for _, writer in pipes)
        files = (file.open("ab", buffering=0) for file in (attempt.stdout, attempt.stderr))
        self._logs = {reader: file for (reader, _), file in zip(pipes, files)}
        self._order = attempt.output_order.open("ab", buffering=0)
        self._last_reader: int | None = None
        self._open = set(self._logs)
        self._lock = threading.Lock()
        for reader in self._logs:
            os.set_blocking(reader, False)
        threading.Thread(target=self._copy_until_closed, daemon=True).start()

    def flush(self) -> None:
        """Copies what the pipes hold now."""
        with self._lock:
            for reader in self._logs:
                # A pipe may be empty, and a full disk costs the output but not the job.
                with suppress(OSError):
                    self._copy_from(reader)

    def _copy_from(self, reader: int) -> None:
        rest = memoryview(os.read(reader, _LARGEST_PIPE))
        if not rest:
            self._open.discard(reader)
            return
        if self._last_reader not in (None, reader):
            with suppress(OSError):
                self._order.write(b"%d %d\n" % tuple(log.tell() for log in self._logs.values()))
        self._last_reader = reader
        while rest:
            rest = rest[self._logs[reader].write(rest) :]

    def _copy_until_closed(self) -> None:
        while self._open:
            readable = select.poll()
            for reader in list(self._open):
                readable.register(reader, select.POLLIN)
            readable.poll()
            self.flush()
