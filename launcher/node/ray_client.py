"""Ray Client's server, which starts when the first client asks for it."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress

from . import network
from .attempt import tail
from .children import TICK, Child, Children
from .context import NodeContext
from .errors import NodeError
from .ray_node import agent_command

_START_SECONDS = 120


class ClientServer:
    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context = context
        self._children = children
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._port = 0

    def port(self, env: dict[str, str]) -> int:
        """Returns the server's port on the loopback address, after starting it if need be."""
        with self._lock:
            if not self._child or self._child.code is not None:
                self._start(env)
            return self._port

    def _start(self, env: dict[str, str]) -> None:
        self._port = network.free_port()
        argv = agent_command("client-server", str(self._port))
        # It forks a server for each client, and gRPC's fork handlers crash that at times.
        env = {"GRPC_ENABLE_FORK_SUPPORT": "0", **env}
        child = self._children.spawn(argv, env=env)
        self._child = child
        deadline = time.monotonic() + _START_SECONDS
        while child.code is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((network.LOOPBACK, self._port)):
                return
            time.sleep(TICK)
        self._children.end_group(child, grace=0)
        raise NodeError(tail(self._context.folder / "log", 8))
