"""The client's side of the head's port."""

from __future__ import annotations

import json
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, BinaryIO

from launcher.errors import AccessError, ClusterError, SshError
from launcher.hosts import Dial, Host
from launcher.hosts.base import Output
from launcher.node.wire import CHUNK, MESSAGE, STDIN, STDOUT, Link
from launcher.state.folder_store import FolderStore


def ask_to_stop(record: FolderStore) -> bool:
    """Whether the head heard. If not, it still finds the outcome on file."""
    with (
        suppress(AccessError, ClusterError, OSError),
        closing(Route.to_head(record).open()) as link,
    ):
        link.send_message(do="stop")
        return True
    return False


def execute(
    record: FolderStore, argv: Sequence[str], stdin: int | None, stdout: BinaryIO, stderr: BinaryIO
) -> int:
    with closing(Route.to_head(record).open()) as link:
        link.send_message(do="exec", argv=list(argv))
        threading.Thread(target=_forward, args=(stdin, link), daemon=True).start()
        while True:
            try:
                kind, data = link.receive()
            except OSError:
                name = record.plan.name
                raise ClusterError(
                    f"lost the connection to {name} before the command ended",
                    hint=f"launcher status {name}",
                ) from None
            if kind == MESSAGE:
                return int(json.loads(data)["code"])
            sink = stdout if kind == STDOUT else stderr
            sink.write(data)
            sink.flush()


def relay(route: Route, service: str) -> socket.socket:
    """A connection to the head's `dashboard`, or to its server for Ray's `client`."""
    link = route.open()
    try:
        link.send_message(do=service)
        cause = link.receive_message().get("failure")
    except OSError:
        cause = "it is stopping, or a launcher without this feature started it"
    if cause is None:
        return link.socket
    link.close()
    raise ClusterError(f"{route.name} does not lead to Ray's {service}", detail=cause)


def output_of(route: Route, argv: Sequence[str], data: bytes) -> Output:
    """Runs a command on the head as a Host runs a script."""
    said = b""
    with closing(route.open()) as link:
        link.send_message(do="exec", argv=list(argv))
        if data:
            link.send(STDIN, data)
        link.send(STDIN)
        while (frame := link.receive())[0] != MESSAGE:
            if frame[0] == STDOUT:
                yield frame[1]
            else:
                said += frame[1]
    return int(json.loads(frame[1])["code"]), said.decode(errors="replace")


def _forward(stdin: int | None, link: Link) -> None:
    with suppress(OSError):
        while stdin is not None and (chunk := os.read(stdin, CHUNK)):
            link.send(STDIN, chunk)
    with suppress(OSError):
        link.send(STDIN)


def node_over_ssh(host: Host, node: str, job: str) -> Host:
    """A compute node, through the login host. PBS sites let in only those who name their job."""
    from launcher.hosts.openssh import Connection
    from launcher.hosts.remote import Remote

    via = host.connection if isinstance(host, Remote) else None
    return Remote(Connection(node, via, {"PBS_JOBID": job}))


class Route:
    """Opens links to an agent's port, by the first way that works and from then on by that."""

    hint = ""

    def __init__(self, name: str, port: dict[str, Any], key: str, dials: list[Dial]) -> None:
        self.name, self._port, self._key, self._dials = name, port, key, dials

    @classmethod
    def to_head(cls, record: FolderStore) -> Route:
        plan, signs = record.plan, record.read_state()
        name = f"the head of {plan.name}"
        if not signs.head:
            raise ClusterError(f"cannot reach {name}", detail="it has not started")
        dials = record.host.dials()
        if plan.node_ssh and signs.allocation:
            node = record.node_names()[0] + plan.node_domain
            dials.append(node_over_ssh(record.host, node, signs.allocation.job).dials()[-1])
        route = cls(name, signs.head, record.secrets["key"], dials)
        if not plan.kube and not plan.node_ssh:
            route.hint = (
                "run this where connections to the compute nodes are allowed; or, if ssh to them "
                "is, set `node_ssh = true` in the site profile"
            )
        return route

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
        raise ClusterError(
            f"cannot reach {self.name}",
            detail="\n".join(dict.fromkeys(problems)),
            hint=self.hint,
        )
