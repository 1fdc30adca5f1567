"""Ray Client's server, which starts when the first client asks for it."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress

from . import network
from .attempt import tail
from .children import TICK, Child, Children
from .context import Failure, NodeContext
from .ray_node import own_program

_START_SECONDS = 120


class ClientServer:
    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context, self._children = context, children
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._port = 0

    def port(self, env: dict[str, str]) -> int:
        """On the loopback address."""
        with self._lock:
            if not self._child or self._child.code is not None:
                self._start(env)
            return self._port

    def _start(self, env: dict[str, str]) -> None:
        self._port = network.free_port()
        argv = own_program("client-server", str(self._port))
        # It forks a server for each client, and gRPC's fork handlers crash that at times.
        env = {"GRPC_ENABLE_FORK_SUPPORT": "0", **env}
        child = self._child = self._children.spawn(argv, env=env)
        deadline = time.monotonic() + _START_SECONDS
        while child.code is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((network.LOOPBACK, self._port)):
                return
            time.sleep(TICK)
        self._children.end_group(child, grace=0)
        raise Failure(tail(self._context.folder / "log", 8))
