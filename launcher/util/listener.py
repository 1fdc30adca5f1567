"""A port on this machine's loopback address, whose connections are served in threads."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from launcher.errors import ConfigError
from launcher.node.protocol.constants import LOOPBACK
from launcher.node.protocol.wire import serve_forever


class Listener:
    def __init__(self, port: int, hint: str) -> None:
        """With port 0, a free one is chosen. `hint` is for the error if it cannot be opened."""
        try:
            self._server = socket.create_server((LOOPBACK, port))
        except (OSError, OverflowError) as error:
            message = f"cannot listen on port {port}"
            raise ConfigError(message, detail=str(error), hint=hint) from None
        self.port: int = self._server.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}"
        self._clients: set[socket.socket] = set()

    def start(self, serve: Callable[[socket.socket], None]) -> None:
        """Calls `serve` for each connection, and closes the connection afterwards."""

        def serve_one(client: socket.socket) -> None:
            self._clients.add(client)
            with suppress(OSError), client:
                serve(client)
            self._clients.discard(client)

        threading.Thread(target=serve_forever, args=(self._server, serve_one), daemon=True).start()

    def close(self) -> None:
        """Stops listening, and drops every open connection."""
        for connection in (self._server, *self._clients):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.close()
