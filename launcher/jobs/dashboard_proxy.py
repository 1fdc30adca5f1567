"""An HTTP proxy on this machine's loopback address that forwards to a Ray dashboard.

The browser never holds Ray's token, because a cookie is sent to every port of a host. It holds a
key that is valid for this tunnel alone, and the proxy adds the token to each request that has it.
"""

from __future__ import annotations

import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from queue import SimpleQueue

import h11

from launcher.errors import LauncherError
from launcher.node.protocol.wire import CHUNK, pipe
from launcher.util.listener import Listener

_LOOPBACK = "127.0.0.1"
_MAX_HEAD_BYTES = 1 << 16
_LOGIN_PATH = "/launcher/"


class Tunnel:
    """A local port that leads to a Ray dashboard. Use it in a `with` block, or call `close`.

    Attributes:
        link: The address to open in a browser. It sets a cookie that admits later requests.
        url: The address for programs, which must send `token` as their bearer token.
        token: Ray's token, or a random one if the cluster has none.
        port: The port on 127.0.0.1.
    """

    def __init__(
        self,
        dial: Callable[[], socket.socket],
        token: str,
        port: int = 0,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        """Starts listening, and serves requests in background threads.

        Args:
            dial: Opens a new connection to the dashboard.
            token: Ray's token. It is empty if the cluster has no authentication.
            port: The local port. With 0, a free one is chosen.
            headers: Headers to add instead of Ray's token, for a dashboard behind a proxy.
            prefix: The path under which that proxy serves the dashboard.

        Raises:
            ConfigError: The port cannot be opened.
        """
        self._listener = Listener(port, hint="leave out --port")
        self.port = self._listener.port
        self.url = self._listener.url
        self.token = token or secrets.token_hex(32)
        self._dial = dial
        self._headers = headers or ({"Authorization": f"Bearer {token}"} if token else {})
        self._prefix = prefix
        self._key = secrets.token_hex(16)
        self._cookie = f"launcher-{self.port}={self._key}"
        self._single_use_keys: set[str] = set()
        self.link = f"{self.url}{_LOGIN_PATH}{self._key}"
        self._listener.start(self._serve)

    def single_use_link(self) -> str:
        """Makes a link that is safe on a browser's command line, which other users can read.

        Returns:
            An address like `link` that works only once.
        """
        key = secrets.token_hex(16)
        self._single_use_keys.add(key)
        return f"{self.url}{_LOGIN_PATH}{key}"

    def close(self) -> None:
        """Stops listening and drops every open connection. The cluster keeps running."""
        self._listener.close()

    def __enter__(self) -> Tunnel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, client: socket.socket) -> None:
        try:
            self._proxy(client)
        except LauncherError as error:
            _respond(client, HTTPStatus.BAD_GATEWAY, str(error))
        except h11.ProtocolError:
            # h11's own message can quote a header, and so a token.
            _respond(client, HTTPStatus.BAD_REQUEST, "The request is not valid HTTP.")

    def _proxy(self, client: socket.socket) -> None:
        """Forwards the requests of one connection, and checks each of them separately."""
        reader = _RequestReader(client)
        request = reader.next_request()
        if not request or not self._admit(request, client):
            return
        with closing(_Upstream(self._dial(), client)) as upstream:
            while True:
                upstream.send(self._rewrite(request), reader.body())
                if _is_upgrade(request):
                    # Nothing more is parsed, so no token can end up inside a WebSocket's stream.
                    upstream.finish_upgrade(reader.unparsed)
                    return
                request = reader.next_request()
                if not request or not self._admit(request, client):
                    return

    def _admit(self, request: h11.Request, client: socket.socket) -> bool:
        """Returns whether the request may be forwarded. If it may not, it is answered here."""
        if self._redeem_link(request):
            cookie = f"Set-Cookie: {self._cookie}; Path=/; HttpOnly; SameSite=Strict"
            _respond(client, HTTPStatus.FOUND, "", cookie, "Location: /")
            return False
        if not self._is_authorized(request):
            _respond(client, HTTPStatus.FORBIDDEN, "Open the link that launcher printed.")
            return False
        return True

    def _redeem_link(self, request: h11.Request) -> bool:
        """Returns whether the request opens a valid link, and uses up a single-use one."""
        path = request.target.decode()
        if request.method != b"GET" or not path.startswith(_LOGIN_PATH):
            return False
        key = path.removeprefix(_LOGIN_PATH)
        is_valid = hmac.compare_digest(key, self._key) or key in self._single_use_keys
        self._single_use_keys.discard(key)
        return is_valid

    def _is_authorized(self, request: h11.Request) -> bool:
        cookies = b";".join(_values(request, b"cookie")).split(b";")
        if any(hmac.compare_digest(each.strip(), self._cookie.encode()) for each in cookies):
            return True
        bearer = f"Bearer {self.token}".encode()
        return any(hmac.compare_digest(each, bearer) for each in _values(request, b"authorization"))

    def _rewrite(self, request: h11.Request) -> h11.Request:
        """Returns the request as the dashboard gets it, with the credentials replaced."""
        added = [(name.encode(), value.encode()) for name, value in self._headers.items()]
        # The page sends an authorization header only if it was given another cluster's token.
        dropped = {b"authorization", b"x-ray-authorization", *(name.lower() for name, _ in added)}
        kept = [pair for pair in request.headers.raw_items() if pair[0].lower() not in dropped]
        if b"host" not in dropped and not _values(request, b"host"):  # optional in HTTP/1.0
            added.append((b"Host", _LOOPBACK.encode()))
        return h11.Request(
            method=request.method,
            target=self._prefix.encode() + request.target,
            headers=[*added, *kept],
            http_version=request.http_version,
        )


class _RequestReader:
    """Parses the requests that a client sends on one connection."""

    def __init__(self, client: socket.socket) -> None:
        self._client = client
        self._parser = h11.Connection(h11.SERVER)

    @property
    def unparsed(self) -> bytes:
        """The bytes that were received after the end of the current request."""
        return self._parser.trailing_data[0]

    def next_request(self) -> h11.Request | None:
        """Returns the head of the next request, or None once the client has disconnected."""
        # Responses bypass the parser, which would wait for one. So each request gets a new parser.
        unparsed = self.unparsed
        self._parser = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        if unparsed:
            self._parser.receive_data(unparsed)
        request = self._next_event()
        if not isinstance(request, h11.Request):
            return None
        if _values(request, b"content-length") and _values(request, b"transfer-encoding"):
            raise h11.RemoteProtocolError("servers disagree on where such a body ends")
        if not request.target.startswith(b"/"):
            raise h11.RemoteProtocolError("a whole URL could take the token to another host")
        return request

    def body(self) -> Iterator[h11.Data]:
        """Yields the body of the current request as it arrives. Trailers are dropped."""
        while isinstance(event := self._next_event(), h11.Data):
            yield event

    def _next_event(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(self._client.recv(CHUNK))
        return event


class _Upstream:
    """A connection to the dashboard. A thread streams its responses to the client unchanged."""

    def __init__(self, dashboard: socket.socket, client: socket.socket) -> None:
        self._dashboard = dashboard
        self._client = client
        self._handshake: h11.Connection | None = None
        self._upgraded: SimpleQueue[bool] = SimpleQueue()
        self._responses = threading.Thread(target=self._copy_responses, daemon=True)
        self._responses.start()

    def send(self, request: h11.Request, body: Iterable[h11.Data]) -> None:
        """Sends one request, and does not wait for the response."""
        # h11 writes only HTTP/1.1, but an HTTP/1.0 client must get a response that it can read.
        modern = h11.Request(method=request.method, target=request.target, headers=request.headers)
        writer = h11.Connection(h11.CLIENT)
        head = writer.send(modern)
        head = head.replace(b" HTTP/1.1\r\n", b" HTTP/%s\r\n" % request.http_version, 1)
        if _is_upgrade(request):
            handshake = h11.Connection(h11.CLIENT)
            handshake.send(modern)
            self._handshake = handshake
        self._dashboard.sendall(head)
        for data in body:
            self._dashboard.sendall(writer.send(data))
        end = writer.send(h11.EndOfMessage())
        if end:
            self._dashboard.sendall(end)

    def finish_upgrade(self, unparsed: bytes) -> None:
        """Passes the client's bytes on if the dashboard switched protocols, and none otherwise."""
        if self._upgraded.get():
            self._dashboard.sendall(unparsed)
            pipe(self._client, self._dashboard)
        else:
            self._client.recv(CHUNK)  # leaves the client time to read the refusal

    def close(self) -> None:
        with suppress(OSError):
            self._dashboard.shutdown(socket.SHUT_RDWR)
        self._responses.join()
        self._dashboard.close()

    def _copy_responses(self) -> None:
        with suppress(OSError):
            while chunk := self._dashboard.recv(CHUNK):
                handshake = self._handshake
                self._client.sendall(chunk)
                if handshake:
                    self._read_handshake(handshake, chunk)
        self._upgraded.put(False)
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_WR)

    def _read_handshake(self, handshake: h11.Connection, chunk: bytes) -> None:
        """Tells `finish_upgrade` the dashboard's decision, once the response's head is complete."""
        handshake.receive_data(chunk)
        with suppress(h11.RemoteProtocolError):
            if handshake.next_event() is h11.NEED_DATA:
                return
        self._handshake = None
        self._upgraded.put(handshake.their_state is h11.SWITCHED_PROTOCOL)


def _values(request: h11.Request, header: bytes) -> list[bytes]:
    return [value for name, value in request.headers if name == header]


def _is_upgrade(request: h11.Request) -> bool:
    return request.method == b"CONNECT" or bool(_values(request, b"upgrade"))


def _respond(client: socket.socket, status: HTTPStatus, text: str, *headers: str) -> None:
    lines = [
        f"HTTP/1.1 {status.value} {status.phrase}",
        "Content-Type: text/plain; charset=utf-8",
        *headers,
        "Cache-Control: no-store",
        "Connection: close",
        "",
        text,
    ]
    client.sendall("\r\n".join(lines).encode(errors="replace"))
