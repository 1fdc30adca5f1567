"""Follows a cluster's logs as they grow."""

from __future__ import annotations

import io
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Protocol

from launcher.state.store import ClusterStore, LogGap
from launcher.util.progress import log
from launcher.util.units import show_size

_CHUNK = 1 << 20


class Tail(Protocol):
    def copy_new_output(self) -> None: ...


class LogFollower:
    """Copies the same log of one attempt after another. `tail_of` opens it for one of them."""

    def __init__(self, store: ClusterStore, tail_of: Callable[[ClusterStore], Tail]) -> None:
        self._store = store
        self._tail_of = tail_of
        self._number = 1
        self._tail = tail_of(store.at_attempt(1))

    def copy_up_to(self, attempt: int) -> None:
        self._tail.copy_new_output()
        while self._number < attempt:
            self._number += 1
            self._tail = self._tail_of(self._store.at_attempt(self._number))
            self._tail.copy_new_output()


class LogTail:
    """Copies what is added to one log, with no gap or repeat if the connection breaks."""

    def __init__(self, store: ClusterStore, file: Path, sink: BinaryIO) -> None:
        self._store = store
        self._file = file
        self._sink = sink
        self.offset = 0  # up to which it has been copied
        self.unwritten = b""  # what has been read from there on
        self.may_have_more = True

    @property
    def has_output(self) -> bool:
        return self.offset > 0

    def copy_new_output(self) -> None:
        self.may_have_more = True
        while self.read_ahead():
            self.write()

    def read_ahead(self) -> bool:
        """Reads on if nothing is left to write. Returns whether there is something now."""
        while self.may_have_more and not self.unwritten:
            try:
                self.unwritten = self._store.read_log(self._file, self.offset, _CHUNK)
                self.may_have_more = len(self.unwritten) == _CHUNK
            except LogGap as gap:
                lost = show_size(gap.offset - self.offset)
                log.warning("%s of %s were not kept; the end follows", lost, self._file.name)
                self.offset = gap.offset
        return bool(self.unwritten)

    def write(self, until: int | None = None) -> None:
        """Copies what has been read, or the part of it before the offset `until`."""
        part = self.unwritten if until is None else self.unwritten[: max(0, until - self.offset)]
        self._sink.write(part)
        self._sink.flush()
        self.unwritten = self.unwritten[len(part) :]
        self.offset += len(part)


class CommandTail:
    """Copies the command's two streams in the order in which it wrote them.

    At each change of stream, the head notes the sizes of both logs in a third file.
    """

    def __init__(self, store: ClusterStore, stdout: BinaryIO | None, stderr: BinaryIO | None):
        streams = {store.attempt.stdout: stdout, store.attempt.stderr: stderr}
        self._tails = [LogTail(store, file, sink) for file, sink in streams.items() if sink]
        self._store = store
        self._turns: deque[tuple[int, int]] = deque()
        self._order_offset = 0

    def copy_new_output(self) -> None:
        for tail in self._tails:
            tail.may_have_more = True
        while waiting := [tail for tail in self._tails if tail.read_ahead()]:
            turn = self._next_turn() if len(waiting) == 2 else None
            for tail, until in zip(waiting, turn or (None, None), strict=False):
                tail.write(until)

    def _next_turn(self) -> tuple[int, int] | None:
        """Returns the first change of stream that has not been copied up to, if there is one."""
        stdout, stderr = self._tails
        while self._turns or self._read_turns():
            turn = self._turns[0]
            if turn[0] > stdout.offset or turn[1] > stderr.offset:
                return turn
            self._turns.popleft()
        return None

    def _read_turns(self) -> bool:
        file = self._store.attempt.output_order
        try:
            text = self._store.read_log(file, self._order_offset, _CHUNK)
        except LogGap as gap:  # what is left begins in the middle of a line
            text = self._store.read_log(file, gap.offset, _CHUNK)
            self._order_offset = gap.offset + text.find(b"\n") + 1
            text = text.partition(b"\n")[2]
        self._order_offset += text.rfind(b"\n") + 1
        self._turns.extend((int(a), int(b)) for a, b in re.findall(rb"(\d+) (\d+)\n", text))
        return bool(self._turns)


def last_line(store: ClusterStore, file: Path) -> str:
    """Returns the last line of a log that is not blank."""
    text = io.BytesIO()
    LogTail(store, file, text).copy_new_output()
    return text.getvalue().decode(errors="replace").strip().rpartition("\n")[2]
