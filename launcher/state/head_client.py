"""The client's side of the one port on which the head's agent listens."""

from __future__ import annotations

import json
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, BinaryIO

from launcher.errors import ClusterError, SshError
from launcher.hosts import Dial, Shell
from launcher.hosts.base import Output, Word
from launcher.node.protocol.wire import CHUNK, MESSAGE, STDIN, STDOUT, Link


class Route:
    """Opens authenticated connections to an agent. The way that worked last is tried first."""

    def __init__(
        self, name: str, port: dict[str, Any], key: str, dials: list[Dial], hint: str = ""
    ) -> None:
        """`name` and `hint` are for the error that says that no way works."""
        self.name = name
        self._port = port
        self._key = key
        self._dials = dials
        self._hint = hint

    def open(self) -> Link:
        problems = []
        for dial in self._dials:
            try:
                link = Link.to_head(self._port, self._key, dial)
            except (OSError, SshError) as error:
                problems.append(str(error))
            else:
                self._dials = [dial, *(other for other in self._dials if other is not dial)]
                return link
        detail = "\n".join(dict.fromkeys(problems))
        raise ClusterError(f"cannot reach {self.name}", detail=detail, hint=self._hint)


class HeadShell(Shell):
    """Runs bash code on the head, through its agent."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        stderr = b""
        with closing(self._route.open()) as link:
            link.send_message(do="exec", argv=["bash", "-c", script, "bash", *map(str, arguments)])
            if data:
                link.send(STDIN, data)
            link.send(STDIN)
            while True:
                kind, chunk = link.receive()
                if kind == MESSAGE:
                    return int(json.loads(chunk)["code"]), stderr.decode(errors="replace")
                if kind == STDOUT:
                    yield chunk
                else:
                    stderr += chunk


def execute(
    link: Link, argv: Sequence[str], stdin: int | None, stdout: BinaryIO, stderr: BinaryIO
) -> int | None:
    """Runs a command on a node. Returns its exit code, or None if the connection was lost."""
    link.send_message(do="exec", argv=list(argv))
    threading.Thread(target=_forward_stdin, args=(stdin, link), daemon=True).start()
    return receive_output(link, stdout, stderr)


def receive_output(link: Link, stdout: BinaryIO, stderr: BinaryIO) -> int | None:
    """Copies a command's output until it ends. Returns the same as `execute`."""
    while True:
        try:
            kind, data = link.receive()
        except OSError:
            return None
        if kind == MESSAGE:
            return int(json.loads(data)["code"])
        sink = stdout if kind == STDOUT else stderr
        sink.write(data)
        sink.flush()


def relay(route: Route, service: str) -> socket.socket:
    """A connection to one of Ray's services on the head: `dashboard` or `client`."""
    return ask(route, f"Ray's {service}", do=service)[0].socket


def link_to_node(route: Route, name: str) -> Link:
    """A link on which the agent of that node takes one request."""
    return ask(route, f"the node {name}", do="node", name=name)[0]


def ask(route: Route, goal: str, **request: str) -> tuple[Link, dict[str, Any]]:
    """Sends the head a request, and returns the link and the answer. `goal` is for the error."""
    link = route.open()
    try:
        link.send_message(**request)
        answer = link.receive_message()
    except OSError:
        answer = {"failure": "it is stopping, or a launcher without this feature started it"}
    if "failure" not in answer:
        return link, answer
    link.close()
    raise ClusterError(f"{route.name} does not lead to {goal}", detail=answer["failure"])


def _forward_stdin(stdin: int | None, link: Link) -> None:
    with suppress(OSError):
        while stdin is not None and (chunk := os.read(stdin, CHUNK)):
            link.send(STDIN, chunk)
    with suppress(OSError):
        link.send(STDIN)
