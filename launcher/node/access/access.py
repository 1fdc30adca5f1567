"""What a client can do on any one node: run a command, open a terminal, or reach a port.

The client connects to the head. If it wants a worker, that one calls the head back, and the head
joins the two connections. So only the head listens, and only for those who hold the key.
"""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING, Any, Callable

from ..host.children import Children
from ..host.context import NodeContext
from ..protocol.constants import LOOPBACK
from ..protocol.wire import Link
from ..ray.ray_node import RayNode

if TYPE_CHECKING:
    from .commands import Command


class NodeAccess:
    """Serves a client on this node. Most nodes never have one, so its parts are imported late."""

    def __init__(
        self,
        context: NodeContext,
        children: Children,
        ray: RayNode,
        environment: Callable[[str], dict[str, str]],
        note_work: Callable[[], None],
    ) -> None:
        """`environment` gives the variables of a command, for the ticket of its code.

        `note_work` is called again and again while the cluster must not count as idle.
        """
        self._context = context
        self._children = children
        self._ray = ray
        self._environment = environment
        self._note_work = note_work

    def serve(self, link: Link, request: Any) -> None:
        action = request["do"]
        if action == "exec":
            from .commands import PipedCommand

            env = self._environment(request.get("code", ""))
            self._relay(link, lambda: PipedCommand(request["argv"], env, self._children))
        elif action == "terminal":
            from .terminal import TerminalCommand

            env = self._environment(request.get("code", ""))
            if request["is_shell"]:
                env.update(self._shell_variables(env))
            self._relay(link, lambda: TerminalCommand(request, env, self._children))
        elif action == "ports":
            from ..protocol.channels import Channels

            Channels(link, self._connect).serve()

    def _relay(self, link: Link, start: Callable[[], Command]) -> None:
        from .relay import Relay

        Relay(link, self._context.plan["lost_timeout"], self._note_work).serve(start)

    def _shell_variables(self, env: dict[str, str]) -> dict[str, str]:
        folder = env.get("LAUNCHER_DATA_DIR", str(self._context.temp_dir))
        return {
            # bash reads a backslash or a dollar in PS1 itself, but not in a variable that it names.
            "PS1": r"($LAUNCHER_CLUSTER) $LAUNCHER_NODE_NAME:\W\$ ",
            "HISTFILE": os.path.join(folder, "bash_history"),
        }

    def _connect(self, port: int) -> socket.socket:
        """A server may listen on either loopback address, or only on the node's own."""
        errors = []
        for address in dict.fromkeys([LOOPBACK, "::1", self._ray.address]):
            try:
                return socket.create_connection((address, port), timeout=10)
            except OSError as error:
                errors.append(error)
        raise errors[0]
