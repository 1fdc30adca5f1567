"""A port on this machine's loopback address that leads to a Ray dashboard.

The browser never holds Ray's token, since cookies go to every port of a host. It holds a key that
is good for this tunnel alone, and the token is added to each of its requests on the way.
"""

from __future__ import annotations

import hmac
import re
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import BinaryIO

from launcher.errors import ConfigError, LauncherError
from launcher.node.wire import CHUNK, pipe, serve_forever

_LOOPBACK = "127.0.0.1"
_LONGEST_HEAD = 1 << 16


class Tunnel:
    """`link` lets a browser in. A program uses `url`, with `token` as its bearer token."""

    def __init__(
        self,
        dial: Callable[[], socket.socket],
        token: str,
        port: int = 0,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        """`headers` and `prefix` are for a dashboard behind a proxy."""
        try:
            self._server = socket.create_server((_LOOPBACK, port))
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"cannot listen on port {port}", detail=str(error), hint="leave out --port"
            ) from None
        self.port: int = self._server.getsockname()[1]
        self.url, self.token = f"http://{_LOOPBACK}:{self.port}", token or secrets.token_hex(32)
        self._headers = headers or ({"Authorization": f"Bearer {token}"} if token else {})
        self._prefix = prefix
        self._dial, self._key, self._single_use = dial, secrets.token_hex(16), set[str]()
        self._callers: set[socket.socket] = set()
        self.link = f"{self.url}/launcher/{self._key}"
        threading.Thread(
            target=serve_forever, args=(self._server, self._serve), daemon=True
        ).start()

    def single_use_link(self) -> str:
        """For a browser's command line, which other users of this machine can read."""
        self._single_use.add(key := secrets.token_hex(16))
        return f"{self.url}/launcher/{key}"

    def close(self) -> None:
        for each in (self._server, *self._callers):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def __enter__(self) -> Tunnel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, caller: socket.socket) -> None:
        self._callers.add(caller)
        with suppress(OSError), caller, caller.makefile("rb") as requests:
            try:
                self._pass_on(requests, caller)
            except LauncherError as error:
                _answer(caller, "502 Bad Gateway", str(error))
        self._callers.discard(caller)

    def _pass_on(self, requests: BinaryIO, caller: socket.socket) -> None:
        if not (head := self._admitted(_read_head(requests), caller)):
            return
        with self._dial() as dashboard:
            answers = threading.Thread(target=pipe, args=(dashboard, caller), daemon=True)
            answers.start()
            try:
                while head:
                    dashboard.sendall(head)
                    _copy_body(head, requests, dashboard)
                    head = self._admitted(_read_head(requests), caller)
            finally:
                with suppress(OSError):
                    dashboard.shutdown(socket.SHUT_RDWR)
                answers.join()

    def _admitted(self, head: bytes, caller: socket.socket) -> bytes:
        """The request's head as it goes on to Ray. Nothing, if it was answered here."""
        cookie = f"launcher-{self.port}"
        if not head:
            return b""
        if asked := re.match(rb"GET /launcher/(\w+) ", head):
            key = asked[1].decode()
            if hmac.compare_digest(key, self._key) or key in self._single_use:
                self._single_use.discard(key)
                setting = f"Set-Cookie: {cookie}={self._key}; Path=/; HttpOnly; SameSite=Strict"
                return _answer(caller, "302 Found", "", setting, "Location: /")
        held = re.search(rf"(?im)^cookie:.*\b{cookie}=(\w+)".encode(), head)
        if not (held and hmac.compare_digest(held[1].decode(), self._key)):
            shown = _header(head, "authorization")
            if not hmac.compare_digest(shown, f"Bearer {self.token}".encode()):
                return _answer(caller, "403 Forbidden", "Open the link that launcher printed.")
        # The page sends no such header, unless it was given a token for another cluster.
        head = re.sub(rb"(?im)^(x-ray-)?authorization:.*\n", b"", head)
        head = re.sub(rb"(?im)^host:.*\n", b"", head) if "Host" in self._headers else head
        head = head.replace(b" ", f" {self._prefix}".encode(), 1)
        added = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        added += "Connection: close\r\n" if _header(head, "transfer-encoding") else ""
        return head.replace(b"\n", b"\n" + added.encode(), 1)


def _read_head(requests: BinaryIO) -> bytes:
    head = b""
    while len(head) < _LONGEST_HEAD and (line := requests.readline(_LONGEST_HEAD)):
        head += line
        if not line.strip():
            return head
    return b""


def _copy_body(head: bytes, requests: BinaryIO, dashboard: socket.socket) -> None:
    length = _header(head, "content-length")
    left = int(length) if length.isdigit() else 0
    if _header(head, "upgrade") or _header(head, "transfer-encoding"):
        left = 1 << 62  # all that follows on this connection
    while left and (chunk := requests.read1(min(left, CHUNK))):  # type: ignore[attr-defined]
        dashboard.sendall(chunk)
        left -= len(chunk)


def _header(head: bytes, name: str) -> bytes:
    found = re.search(rf"(?im)^{name}:(.*)".encode(), head)
    return found[1].strip() if found else b""


def _answer(caller: socket.socket, status: str, text: str, *headers: str) -> bytes:
    lines = [f"HTTP/1.1 {status}", "Content-Type: text/plain; charset=utf-8", *headers]
    lines += ["Cache-Control: no-store", "Connection: close", "", text]
    caller.sendall("\r\n".join(lines).encode(errors="replace"))
    return b""
