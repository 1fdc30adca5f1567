"""Carries many TCP connections over one link. The client and the agent both run this.

A browser opens more connections than an ssh login has sessions, and each new link costs a login's
round trips. Each channel has a window of its own, so a slow one does not hold up the others.
"""

from __future__ import annotations

import enum
import itertools
import queue
import socket
import struct
import threading
from contextlib import suppress
from typing import Callable

from .wire import CHUNK, HEARTBEAT, Link, start_thread

# OPEN has the port, empty DATA ends one direction, CREDIT allows one more DATA, and RESET says why.
OPEN, DATA, CREDIT, RESET = range(HEARTBEAT + 1, HEARTBEAT + 5)
_NUMBER = struct.Struct("!I")
_NO_LINGER = struct.pack("ii", 1, 0)
_WINDOW = 16  # the frames that may be on their way, in each direction


class Channels:
    """One end of such a link. `serve` must be running while it is used."""

    def __init__(
        self,
        link: Link,
        connect: Callable[[int], socket.socket] | None = None,
        on_reset: Callable[[str], None] = lambda why: None,
    ) -> None:
        """`connect` opens a port for the other end. `on_reset` is told why that could not."""
        self._link = link
        self._connect = connect
        self._on_reset = on_reset
        self._numbers = itertools.count()
        self._open: dict[int, _Channel] = {}
        self.is_closed = False

    def carry(self, connection: socket.socket, port: int) -> None:
        """Joins `connection` to a port at the other end, and returns once both have finished."""
        channel = self._add(next(self._numbers))
        try:
            channel.send(OPEN, _NUMBER.pack(port))
            channel.run(connection)
        finally:
            del self._open[channel.number]

    def serve(self) -> None:
        """Hands each frame to its channel until the link ends, and then ends every channel."""
        with suppress(OSError):
            while True:
                self._dispatch(*self._link.receive())
        self.is_closed = True
        self._link.close()
        for channel in list(self._open.values()):
            channel.abort()

    def close(self) -> None:
        self._link.close()

    def _dispatch(self, kind: int, frame: bytes) -> None:
        """Never waits for a channel's own connection."""
        if kind == HEARTBEAT:
            if self._connect:
                self._link.send(HEARTBEAT)
            return
        (number,) = _NUMBER.unpack_from(frame)
        data = frame[_NUMBER.size :]
        if kind == OPEN:
            if not start_thread(self._answer, self._add(number), *_NUMBER.unpack(data)):
                self._open.pop(number).send(RESET, b"it is out of threads")
            return
        if kind == RESET and data:
            self._on_reset(data.decode())
        channel = self._open.get(number)
        if channel:
            channel.receive(kind, data)

    def _add(self, number: int) -> _Channel:
        channel = _Channel(self._link, number)
        self._open[number] = channel
        return channel

    def _answer(self, channel: _Channel, port: int) -> None:
        assert self._connect
        try:
            with self._connect(port) as connection:
                channel.run(connection)
        except (OSError, RuntimeError) as error:  # the second is for want of a thread
            why = getattr(error, "strerror", None) or error
            with suppress(OSError):
                channel.send(RESET, f"port {port}: {why}".encode())
        finally:
            del self._open[channel.number]


class _Event(enum.Enum):
    THIS_END_DONE = enum.auto()
    OTHER_END_DONE = enum.auto()
    ABORTED = enum.auto()


class _Channel:
    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self.number = number
        self._credits = threading.Semaphore(_WINDOW)
        self._inbox: queue.SimpleQueue[bytes | _Event] = queue.SimpleQueue()
        self._is_aborted = False

    def send(self, kind: int, data: bytes = b"") -> None:
        self._link.send(kind, _NUMBER.pack(self.number) + data)

    def receive(self, kind: int, data: bytes) -> None:
        if kind == DATA:
            self._inbox.put(data or _Event.OTHER_END_DONE)
        elif kind == CREDIT:
            self._credits.release()
        else:
            self.abort()

    def abort(self) -> None:
        """Resets the connection."""
        self._is_aborted = True
        self._inbox.put(_Event.ABORTED)
        self._credits.release()

    def run(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader = threading.Thread(target=self._read_from, args=(connection,), daemon=True)
        reader.start()
        try:
            self._write_to(connection)
        except OSError:
            self._reset()
        with suppress(OSError):
            if self._is_aborted:
                # So closing resets it. After a FIN, a peer that is sending may wait for minutes.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            connection.shutdown(socket.SHUT_RD)  # wakes the reader
        reader.join()

    def _write_to(self, connection: socket.socket) -> None:
        """Returns once both directions have ended, or the channel is aborted."""
        ended: set[_Event] = set()
        while not ended >= {_Event.OTHER_END_DONE, _Event.THIS_END_DONE}:
            entry = self._inbox.get()
            if isinstance(entry, bytes):
                connection.sendall(entry)
                self.send(CREDIT)
                continue
            if entry is _Event.ABORTED:
                return
            if entry is _Event.OTHER_END_DONE:
                connection.shutdown(socket.SHUT_WR)
            ended.add(entry)

    def _read_from(self, connection: socket.socket) -> None:
        try:
            while self._credits.acquire() and not self._is_aborted:
                data = connection.recv(CHUNK)
                self.send(DATA, data)
                if not data:
                    break
            self._inbox.put(_Event.THIS_END_DONE)
        except OSError:
            self._reset()

    def _reset(self) -> None:
        self.abort()
        with suppress(OSError):
            self.send(RESET)
