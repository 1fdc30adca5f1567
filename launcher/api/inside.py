"""The ways into a running cluster: commands, terminals, ports and JupyterLab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import BinaryIO

from launcher.api.forward import Forward, NodePorts, check_port
from launcher.errors import ClusterError, match_choice, suggest
from launcher.lifecycle.head import route_to_head
from launcher.node.protocol.wire import Link
from launcher.state import head_client
from launcher.state.head_client import Route
from launcher.state.model import AttemptState
from launcher.state.store import ClusterStore
from launcher.state.terminal_client import run_on_terminal
from launcher.util.progress import log

# The user's own start-up files would activate another environment.
_SHELL = ("bash", "--norc", "-i")


class Inside:
    """Every method needs the cluster to be running. A node of None is the head."""

    def __init__(self, store: ClusterStore, require_alive: Callable[[], None]) -> None:
        self._store = store
        self._require_alive = require_alive
        self._ports: dict[str | None, NodePorts] = {}
        self._route: Route | None = None

    def route(self) -> Route:
        """Returns the way to the head. It is found only once, unless the cluster can restart."""
        if not self._route or self._store.plan.max_restarts:
            self._route = route_to_head(self._store)
        return self._route

    def execute(
        self,
        command: Sequence[str],
        node: str | None,
        stdin: int | None,
        stdout: BinaryIO,
        stderr: BinaryIO,
        code: str,
    ) -> int:
        """`code` is the ticket of the code that the command is to keep, or empty."""
        # The head of an earlier release can do this much.
        link = self.route().open() if node is None else self._link_to(node)
        with closing(link):
            return self._code(head_client.execute(link, command, stdin, stdout, stderr, code))

    def terminal(
        self,
        command: Sequence[str],
        node: str | None,
        stdin: int | None,
        stdout: BinaryIO,
        code: str = "",
    ) -> int:
        """Runs a shell if there is no command."""
        with closing(self._link_to(node)) as link:
            argv = command or _SHELL
            return self._code(run_on_terminal(link, argv, not command, stdin, stdout, code))

    def jupyter(self, local_port: int) -> Forward:
        check_port(local_port, lowest=0)
        log.info("Starting JupyterLab, unless it runs already")
        link, answer = head_client.ask(self.route(), "JupyterLab", do="jupyter")
        link.close()
        plan = self._store.plan
        if not answer["installed"]:
            hint = plan.jupyter_hint or "an environment that has jupyterlab"
            can_add = plan.takes_updates and plan.origin and plan.origin.choice
            hint += ", and run this again" if can_add else ", and start a new cluster"
            raise ClusterError(f"{plan.environment} has no JupyterLab", hint=hint)
        forward = self.forward(answer["port"], local_port, None)
        forward.link = f"{forward.url}/lab?token={answer['token']}"
        if plan.snapshot:
            log.info("Notebooks are saved at the site: `launcher pull %s` fetches them", plan.name)
        return forward

    def forward(self, port: int, local_port: int | None, node: str | None) -> Forward:
        check_port(port, lowest=1)
        if local_port is not None:
            check_port(local_port, lowest=0)
        _, state = self._store.latest()
        name = self._node_name(node, state)
        if node not in self._ports:
            self._ports[node] = NodePorts(name, partial(self._link_to, node), self._require_alive)
        return Forward(self._ports[node], name, port, local_port)

    def _link_to(self, node: str | None) -> Link:
        name = self._node_name(node, self._store.latest()[1])
        return head_client.link_to_node(self.route(), name)

    def _node_name(self, typed: str | None, state: AttemptState) -> str:
        names = [node.name for node in state.members.nodes]
        cluster = self._store.plan.name
        if not names:
            raise ClusterError(f"{cluster} is not ready", hint=f"launcher status {cluster}")
        name = names[0] if typed is None else match_choice(typed, names)
        if name not in names:
            raise ClusterError(f"{cluster} has no node {name!r:.80}", hint=suggest(name, names))
        return name

    def _code(self, code: int | None) -> int:
        if code is None:
            name = self._store.plan.name
            message = f"lost the connection to {name} before the command ended"
            raise ClusterError(message, hint=f"launcher status {name}")
        return code
