"""The protocol of the head's port: both ends prove that they hold the key, then exchange frames."""

from __future__ import annotations

import hmac
import json
import os
import select
import socket
import struct
import threading
from contextlib import suppress
from typing import IO, Any, Callable, Iterator

MESSAGE, STDIN, STDOUT, STDERR, HEARTBEAT = range(5)
CHUNK = 1 << 16
_HEADER = struct.Struct("!BI")
_LARGEST_FRAME = 1 << 24
_NONCE_BYTES = 32
_SLICES = 10


def dial(address: str, port: int) -> socket.socket:
    return socket.create_connection((address, port), timeout=4)


def pipe(source: socket.socket, sink: socket.socket) -> None:
    """Copies bytes until the source ends, and then closes the sink for writing."""
    with suppress(OSError):
        while chunk := source.recv(CHUNK):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def encode_frame(kind: int, data: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(data)) + data


def encode_message(**message: object) -> bytes:
    return encode_frame(MESSAGE, json.dumps(message).encode())


def take_frames(received: bytearray) -> Iterator[tuple[int, bytearray]]:
    """Removes each whole frame from the start of `received`, and yields its kind and its data."""
    while len(received) >= _HEADER.size:
        kind, size = _decode_header(received)
        end = _HEADER.size + size
        if len(received) < end:
            return
        data = received[_HEADER.size : end]
        del received[:end]
        yield kind, data


def _decode_header(frame: bytes | bytearray) -> tuple[int, int]:
    kind, size = _HEADER.unpack_from(frame)
    if size > _LARGEST_FRAME:
        raise ConnectionError("the frame is too large")
    return kind, size


def start_thread(target: Callable[..., object], *arguments: object) -> bool:
    """Returns False if the node is out of threads, which must not end the caller's own."""
    try:
        threading.Thread(target=target, args=arguments, daemon=True).start()
    except RuntimeError:
        return False
    return True


def serve_forever(server: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    """Calls `serve` in a new thread for each connection, until the server is closed."""
    while server.fileno() >= 0:
        try:
            threading.Thread(target=serve, args=(server.accept()[0],), daemon=True).start()
        except (OSError, RuntimeError):  # out of descriptors or threads for the moment
            threading.Event().wait(0.1)


class Link:
    """A connection that carries frames. Every failure, even a wrong key, raises OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        if connection.family != socket.AF_UNIX:  # forwarding over ssh gives a Unix socket
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._sending = threading.Lock()
        self._answers_heartbeats = False
        self._patience: float | None = None  # the seconds of silence after which receiving fails

    @classmethod
    def to_head(
        cls, head: dict[str, Any], key: str, dial: Callable[[str, int], socket.socket] = dial
    ) -> Link:
        """Connects to the first of the head's addresses that works, and authenticates."""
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
        """Proves that we hold the key, and checks that the other end does.

        The key is never sent. Each proof includes its sender's role, so it cannot be echoed back.
        """
        self._set_timeout(20)
        ours = os.urandom(_NONCE_BYTES)
        self.socket.sendall(ours)
        theirs = self._read(_NONCE_BYTES)
        self.socket.sendall(hmac.digest(key.encode(), own_role + theirs + ours, "sha256"))
        expected = hmac.digest(key.encode(), other_role + ours + theirs, "sha256")
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise ConnectionError("the other end does not hold this cluster's key")
        self._set_timeout(None)

    def send(self, kind: int, data: bytes = b"") -> None:
        with self._sending:
            self.socket.sendall(encode_frame(kind, data))

    def receive(self) -> tuple[int, bytes]:
        kind, size = _decode_header(self._read(_HEADER.size))
        return kind, self._read(size)

    def send_message(self, **message: object) -> None:
        with self._sending:
            self.socket.sendall(encode_message(**message))

    def receive_message(self) -> Any:
        """Returns the next message, skipping heartbeats."""
        while True:
            kind, data = self.receive()
            if kind == MESSAGE:
                return json.loads(data)
            if self._answers_heartbeats:
                self.send(HEARTBEAT)

    def send_file(self, file: IO[bytes]) -> None:
        while chunk := file.read(CHUNK):
            self.send(STDIN, chunk)
        self.send(STDIN)

    def receive_file(self) -> Iterator[bytes]:
        while chunk := self.receive()[1]:
            yield chunk

    def answer_heartbeats(self, timeout: float) -> None:
        """Makes `receive_message` answer each heartbeat, and fail after `timeout` silent seconds.

        It needs no thread, which suits the head with its many connections.
        """
        self._set_timeout(timeout)
        self._answers_heartbeats = True

    def send_heartbeats(self, timeout: float) -> None:
        """Starts sending heartbeats, and makes receiving fail after `timeout` silent seconds."""

        def beat() -> None:
            # Its own thread, so that a stalled shared file system does not look like a lost node.
            with suppress(OSError):
                while not threading.Event().wait(timeout / 10):
                    self.send(HEARTBEAT)

        self._set_timeout(timeout)
        threading.Thread(target=beat, daemon=True).start()

    def wait_without_limit(self) -> None:
        """Undoes `answer_heartbeats`."""
        self._set_timeout(None)
        self._answers_heartbeats = False

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _set_timeout(self, seconds: float | None) -> None:
        self.socket.settimeout(seconds)
        self._patience = seconds

    def _await_data(self, seconds: float) -> None:
        """Waits in slices, so that the time for which a job is suspended counts as only one."""
        readable = select.poll()
        try:
            readable.register(self.socket, select.POLLIN)
        except ValueError:
            raise ConnectionError("the connection closed") from None
        if not any(readable.poll(1000 * seconds / _SLICES) for _ in range(_SLICES)):
            raise TimeoutError("timed out")

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if self._patience:
                self._await_data(self._patience)
            chunk = self.socket.recv(size - len(data))
            if not chunk:
                raise ConnectionError("the connection closed")
            data += chunk
        return bytes(data)
