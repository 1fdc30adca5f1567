"""The head's one port: both ends prove that they hold the cluster's key, then trade frames."""

from __future__ import annotations

import hmac
import json
import os
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, Callable

MESSAGE, STDIN, STDOUT, STDERR, BEAT = range(5)
CHUNK = 1 << 16
_HEADER = struct.Struct("!BI")
_LARGEST_FRAME = 1 << 24
_NONCE = 32


def dial(address: str, port: int) -> socket.socket:
    return socket.create_connection((address, port), timeout=4)


def pipe(source: socket.socket, sink: socket.socket) -> None:
    """Copies until the source ends, and passes the end on."""
    with suppress(OSError):
        while chunk := source.recv(CHUNK):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def serve_forever(server: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    """Gives each caller a thread, until the server is closed."""
    while server.fileno() >= 0:
        try:
            threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start()
        except (OSError, RuntimeError):  # out of descriptors or threads for the moment
            threading.Event().wait(0.1)


class Link:
    """A connection. Every failure, a refused key included, is an OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        if connection.family != socket.AF_UNIX:  # as it is through ssh
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._sending = threading.Lock()
        self._echoes = False

    @classmethod
    def to_head(
        cls, head: dict[str, Any], key: str, dial: Callable[[str, int], socket.socket] = dial
    ) -> Link:
        """Tries the head's addresses in its order of preference."""
        problems = []
        for address in head["addresses"]:
            link = None
            try:
                link = cls(dial(address, head["port"]))
                link.authenticate(key, b"caller", b"head")
                return link
            except OSError as error:
                problems.append(f"{address}:{head['port']}: {error.strerror or error}")
                if link:
                    link.close()
        raise ConnectionError("; ".join(problems))

    def authenticate(self, key: str, own_role: bytes, other_role: bytes) -> None:
        """The key never travels, and the roles keep a proof from being echoed back."""
        self.socket.settimeout(20)
        ours = os.urandom(_NONCE)
        self.socket.sendall(ours)
        theirs = self._read(_NONCE)
        self.socket.sendall(hmac.digest(key.encode(), own_role + theirs + ours, "sha256"))
        expected = hmac.digest(key.encode(), other_role + ours + theirs, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise ConnectionError("the other end does not hold this cluster's key")
        self.socket.settimeout(None)

    def send(self, kind: int, data: bytes = b"") -> None:
        with self._sending:
            self.socket.sendall(_HEADER.pack(kind, len(data)) + data)

    def receive(self) -> tuple[int, bytes]:
        kind, size = _HEADER.unpack(self._read(_HEADER.size))
        if size > _LARGEST_FRAME:
            raise ConnectionError("the frame is too large")
        return kind, self._read(size)

    def send_message(self, **message: object) -> None:
        self.send(MESSAGE, json.dumps(message).encode())

    def receive_message(self) -> Any:
        """The next message, passing over heartbeats."""
        while True:
            kind, data = self.receive()
            if kind == MESSAGE:
                return json.loads(data)
            if self._echoes:
                self.send(BEAT)

    def answer_beats(self, patience: float) -> None:
        """As `keep_beating`, for the end that has many links: `hear` does it, with no thread."""
        self.socket.settimeout(patience)
        self._echoes = True

    def keep_beating(self, patience: float) -> None:
        """From now on, silence for `patience` seconds means that the other end is lost."""

        def beat() -> None:
            # Its own thread, so that a stalled shared file system does not look like a lost node.
            with suppress(OSError):
                while not threading.Event().wait(patience / 10):
                    self.send(BEAT)

        self.socket.settimeout(patience)
        threading.Thread(target=beat, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = self.socket.recv(size - len(data))
            if not chunk:
                raise ConnectionError("the connection closed")
            data += chunk
        return bytes(data)
