"""A port on this machine's loopback address, which serves only this user's connections."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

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
                if _is_from_this_user(client):
                    serve(client)
            self._clients.discard(client)

        threading.Thread(target=serve_forever, args=(self._server, serve_one), daemon=True).start()

    def close(self) -> None:
        """Stops listening, and drops every open connection."""
        for connection in (self._server, *self._clients):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.close()


def _is_from_this_user(client: socket.socket) -> bool:
    """Root counts too, since it could become this user.

    Only Linux tells who has connected, and under WSL the browser's socket is not among its own.
    """
    if sys.platform != "linux":
        return True
    # The table is not read in one step, so a busy host's may lack a line.
    owners = (_owner_of_other_end(client) for _ in range(3))
    owner = next((each for each in owners if each is not None), None)
    if owner is None:
        return "microsoft" in os.uname().release.lower()
    return owner in (0, os.geteuid())


def _owner_of_other_end(client: socket.socket) -> int | None:
    ends = [_as_in_proc(*client.getpeername()), _as_in_proc(*client.getsockname())]
    # An IPv6 socket can connect to an IPv4 address too, which is then the end of its own.
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, uid, _, inode, *_ = line.split()
            if local.endswith(ends[0]) and remote.endswith(ends[1]):
                # A socket that has been closed has no inode, and is listed as root's.
                return int(uid) if inode != "0" else -1
    return None


def _as_in_proc(address: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(address), sys.byteorder):08X}:{port:04X}"
