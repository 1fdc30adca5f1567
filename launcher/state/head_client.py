"""The client's side of the one port on which the head's agent listens."""

from __future__ import annotations

import json
import math
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, BinaryIO

from launcher.errors import ClusterError, SshError
from launcher.hosts import Dial, Shell
from launcher.hosts.base import Output, Word
from launcher.node.protocol.wire import CHUNK, HEARTBEAT, MESSAGE, STDIN, STDOUT, Link


class Route:
    """Opens authenticated connections to an agent. The way that worked last is tried first."""

    def __init__(
        self, name: str, port: dict[str, Any], key: str, dials: list[Dial], hint: str = ""
    ) -> None:
        """`name` and `hint` are for the error that says that no way works."""
        self.name = name
        self.has_worked = False
        self._port = port
        self._key = key
        self._dials = dials
        self._hint = hint
        self._this_thread = threading.local()

    @contextmanager
    def on_one_link(self) -> Iterator[None]:
        """Inside this block, a link that `borrowed` has given is used again by the next request."""
        spare: list[Link] = []
        self._this_thread.spare = spare
        try:
            yield
        finally:
            self._this_thread.spare = None
            for link in spare:
                link.close()

    @contextmanager
    def borrowed(self) -> Iterator[Link]:
        """Yields a link for a request after which the head takes another."""
        with ExitStack() as stack:
            link = stack.enter_context(closing(self.open()))
            yield link
            spare = getattr(self._this_thread, "spare", None)
            if spare is not None:
                spare.append(link)
                stack.pop_all()

    def open(self) -> Link:
        spare: list[Link] | None = getattr(self._this_thread, "spare", None)
        if spare:
            return spare.pop()
        problems = []
        for dial in self._dials:
            try:
                link = Link.to_head(self._port, self._key, dial)
            except (OSError, SshError) as error:
                problems.append(str(error))
            else:
                self._dials = [dial, *(other for other in self._dials if other is not dial)]
                self.has_worked = True
                return link
        detail = "\n".join(dict.fromkeys(problems))
        raise ClusterError(f"cannot reach {self.name}", detail=detail, hint=self._hint)


class RemoteCommand:
    """The client's end of a command's link. node/access/relay.py describes the protocol.

    One thread reads the output, and another may send input. An agent of an earlier release sets no
    limit on the input and asks for no heartbeats, and so is given neither.
    """

    def __init__(self, link: Link, **request: object) -> None:
        """Asks the agent to start the command."""
        link.send_message(**request)
        self._link = link
        self._is_closed = threading.Event()
        self._limit_changed = threading.Condition()
        self._input_limit = math.inf
        self._input_sent = 0
        self.code: int | None = None  # set when the output has ended

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Yields the kind and the data of each frame. Raises OSError if the connection is lost."""
        while self.code is None:
            kind, data = self._link.receive()
            if kind == MESSAGE:
                self._handle_message(json.loads(data))
            else:
                yield kind, data

    def copy_output(self, stdout: BinaryIO, stderr: BinaryIO) -> int | None:
        """Returns the command's exit code, or None if the connection was lost."""
        frames = self.output()
        while True:
            try:
                kind, data = next(frames)
            except (StopIteration, OSError):
                return self.code
            sink = stdout if kind == STDOUT else stderr
            sink.write(data)
            sink.flush()

    def send_input(self, chunks: Iterable[bytes]) -> None:
        """Sends the chunks as the agent has room for them, and then the end of the input."""
        with suppress(OSError):
            for chunk in chunks:
                with self._limit_changed:
                    self._limit_changed.wait_for(lambda: self._input_sent < self._input_limit)
                self._link.send(STDIN, chunk)
                self._input_sent += len(chunk)
        with suppress(OSError):
            self._link.send(STDIN)

    def close(self) -> None:
        """Closes the link, which stops the command if it still runs."""
        self._is_closed.set()
        self._link.close()
        self._set_input_limit(math.inf)  # wakes `send_input`, which then finds the link closed

    def _handle_message(self, message: dict[str, Any]) -> None:
        if "input_limit" in message:
            self._set_input_limit(message["input_limit"])
        if "heartbeat_seconds" in message:
            # Its own thread, so that a slow reader of the output does not look like a lost client.
            seconds = message["heartbeat_seconds"]
            threading.Thread(target=self._send_heartbeats, args=(seconds,), daemon=True).start()
        if "code" in message:
            self.code = int(message["code"])

    def _set_input_limit(self, limit: float) -> None:
        with self._limit_changed:
            self._input_limit = limit
            self._limit_changed.notify()

    def _send_heartbeats(self, seconds: float) -> None:
        with suppress(OSError):
            while not self._is_closed.wait(seconds):
                self._link.send(HEARTBEAT)


class HeadShell(Shell):
    """Runs bash code on the head, through its agent."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        argv = ["bash", "-c", script, "bash", *map(str, arguments)]
        chunks = (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
        stderr = b""
        with closing(self._route.open()) as link, closing(_start(link, argv, chunks)) as command:
            for kind, chunk in command.output():
                if kind == STDOUT:
                    yield chunk
                else:
                    stderr += chunk
        assert command.code is not None
        return command.code, stderr.decode(errors="replace")


def execute(
    link: Link,
    argv: Sequence[str],
    stdin: int | None,
    stdout: BinaryIO,
    stderr: BinaryIO,
    code: str = "",
) -> int | None:
    """Runs a command on a node. Returns its exit code, or None if the connection was lost.

    `code` is the ticket of the code that the command is to keep.
    """
    with closing(_start(link, argv, _read_chunks(stdin), code)) as command:
        return command.copy_output(stdout, stderr)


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


def _start(
    link: Link, argv: Sequence[str], chunks: Iterable[bytes], code: str = ""
) -> RemoteCommand:
    """Starts a command, and a thread that sends `chunks` to its standard input."""
    command = RemoteCommand(link, do="exec", argv=list(argv), code=code)
    threading.Thread(target=command.send_input, args=(chunks,), daemon=True).start()
    return command


def _read_chunks(stdin: int | None) -> Iterator[bytes]:
    while stdin is not None and (chunk := os.read(stdin, CHUNK)):
        yield chunk
