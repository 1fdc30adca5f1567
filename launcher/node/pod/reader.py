"""Runs the commands that read results or write inputs, where no cluster is running."""

from __future__ import annotations

import os
import signal
import socket
import time
from contextlib import closing, suppress
from typing import Callable

from ..access.commands import PipedCommand
from ..access.relay import Relay
from ..host.children import Children
from ..protocol.constants import LOOPBACK
from ..protocol.pod_layout import INPUTS, PORTS
from ..protocol.wire import Link, serve_forever, start_thread

_LOST_SECONDS = 60
_IDLE_SECONDS = 900  # the client may be busy with the hash of a large file


def serve_command(
    link: Link, argv: list[str], children: Children, note_work: Callable[[], None] = lambda: None
) -> None:
    relay = Relay(link, _LOST_SECONDS, note_work)
    relay.serve(lambda: PipedCommand(argv, dict(os.environ), children))


def main() -> None:
    """Is the first process of a pod that has mounted the results. It ends once it is unused."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    key = (INPUTS / "inputs/key").read_text()
    children = Children()
    used_at = time.monotonic()

    def note_work() -> None:
        nonlocal used_at
        used_at = time.monotonic()

    def serve(connection: socket.socket) -> None:
        with suppress(OSError), closing(Link(connection)) as link:
            link.authenticate(key, b"head", b"caller")
            serve_command(link, link.receive_message()["argv"], children, note_work)

    start_thread(serve_forever, socket.create_server((LOOPBACK, PORTS.agent)), serve)
    children.wait(lambda: time.monotonic() > used_at + _IDLE_SECONDS, float("inf"))
