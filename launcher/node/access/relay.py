"""Carries a command's input and output over its client's link, for `exec` and for terminals.

The agent speaks first, with a message that has two keys:

- `heartbeat_seconds` says how often the client must send a heartbeat. A broken network sends no
  error, and sshd keeps its own connection to the agent open, so only silence shows the loss.
- `input_limit` says how many bytes of input the client may send in all. Later messages raise it as
  the command reads. So the agent can always read the link, and neither a heartbeat nor the end of
  the connection is stuck behind input that the command does not want.

An empty STDIN frame ends the input, and a message with `size` resizes a terminal. The agent's last
message has the exit `code`.
"""

from __future__ import annotations

import json
import os
import select
from collections import deque
from contextlib import closing, suppress
from typing import Callable

from ..host.children import TICK
from ..host.liveness import AwakeClock
from ..protocol.log import log
from ..protocol.wire import (
    CHUNK,
    MESSAGE,
    STDERR,
    STDIN,
    Link,
    encode_frame,
    encode_message,
    take_frames,
)
from .commands import Command, LaunchError

INPUT_WINDOW = 4 << 20  # the bytes of input by which the client may be ahead of the command
# The client has no limit until the first message reaches it, so it may overshoot the window.
MOST_INPUT_HELD = 8 * INPUT_WINDOW
# What is read after the command has exited is limited, as a background child may write for ever.
_MOST_LAST_OUTPUT = 2 << 20


class _Backlog:
    """The input that a command has yet to take. One large buffer would be copied as it grew."""

    def __init__(self) -> None:
        self.chunks: deque[bytearray] = deque()
        self.size = 0
        self.taken = 0  # the bytes that have left it so far

    def add(self, data: bytearray) -> None:
        self.size += len(data)
        if self.chunks and len(self.chunks[-1]) < CHUNK // 2:  # tiny chunks would waste memory
            self.chunks[-1] += data
        elif data:
            self.chunks.append(data)

    def remove(self, count: int) -> None:
        """Removes `count` bytes from the start of the first chunk."""
        self.size -= count
        self.taken += count
        del self.chunks[0][:count]
        if not self.chunks[0]:
            self.chunks.popleft()


class Relay:
    """Serves one command. It waits only in `poll`, so a full stream holds up no other."""

    def __init__(self, link: Link, lost_timeout: float, note_work: Callable[[], None]) -> None:
        self._socket = link.socket
        self._lost_timeout = lost_timeout
        self._note_work = note_work
        self._clock = AwakeClock()  # the time for which the job is suspended is not silence
        self._last_heard = 0.0
        self._from_client = bytearray()
        self._to_client = bytearray()
        self._input = _Backlog()
        self._input_limit = INPUT_WINDOW
        self._has_input_ended = False
        self._closed_outputs: set[int] = set()

    def serve(self, start: Callable[[], Command]) -> None:
        """Runs the command that `start` returns. If the client is lost, the command is stopped."""
        self._socket.setblocking(False)
        self._to_client += encode_message(
            heartbeat_seconds=self._lost_timeout / 10, input_limit=self._input_limit
        )
        try:
            self._send()
            code = self._run(start)
        except OSError as error:
            log(f"stopped a command, as its client was lost: {error}")
            return
        self._to_client += encode_message(code=code)
        self._input = _Backlog()
        # The client closes first. Otherwise its next heartbeat would reset the connection, and it
        # would lose the output and the code that it had yet to read.
        with suppress(OSError):
            while True:
                self._send()
                self._poll({})
                self._from_client.clear()

    def _run(self, start: Callable[[], Command]) -> int:
        """Returns the exit code. Raises OSError if the client is lost."""
        try:
            command = start()
        except LaunchError as error:
            self._to_client += encode_frame(STDERR, error.message)
            return error.code
        command.child.is_users = True
        with closing(command):
            for descriptor in (command.stdin, *command.outputs):
                os.set_blocking(descriptor, False)
            while command.child.code is None:
                self._carry_streams(command)
            for descriptor, kind in command.outputs.items():
                limit = len(self._to_client) + _MOST_LAST_OUTPUT
                while len(self._to_client) < limit:
                    if not self._read_output(descriptor, kind):
                        break
            self._send()  # closing a terminal may take seconds
            return command.child.code

    def _carry_streams(self, command: Command) -> None:
        """Waits for a tick at most, and moves whatever can be moved."""
        ready = self._poll(self._awaited_events(command))
        self._handle_frames(command)
        has_output = False
        for descriptor, kind in command.outputs.items():
            if ready.get(descriptor, 0) & ~select.POLLOUT:
                has_output |= self._read_output(descriptor, kind)
        if self._input.size:
            self._write_input(command.stdin, ready.get(command.stdin, 0))
        if self._has_input_ended and not self._input.size:
            command.end_input(is_quiet=not ready)
        if not ready:
            self._closed_outputs.clear()  # a program may open its terminal again
        if has_output or command.is_busy():
            self._note_work()
        self._send()

    def _awaited_events(self, command: Command) -> dict[int, int]:
        """Returns the events to poll for, by descriptor. A terminal has one for both directions."""
        events = {}
        if len(self._to_client) < CHUNK:  # otherwise the command waits for its slow client
            events = dict.fromkeys(command.outputs.keys() - self._closed_outputs, select.POLLIN)
        if self._input.size:
            events[command.stdin] = events.get(command.stdin, 0) | select.POLLOUT
        return events

    def _handle_frames(self, command: Command) -> None:
        for kind, data in take_frames(self._from_client):
            if kind == STDIN and not self._has_input_ended:
                self._input.add(data)
                self._has_input_ended = not data
                self._note_work()
            elif kind == MESSAGE:
                command.resize(json.loads(data)["size"])

    def _read_output(self, descriptor: int, kind: int) -> bool:
        """Queues a chunk of output for the client. Returns whether there was any."""
        try:
            data = os.read(descriptor, CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # this is how a terminal says that no program has it open
            data = b""
        if data:
            self._to_client += encode_frame(kind, data)
        else:
            self._closed_outputs.add(descriptor)
        return bool(data)

    def _write_input(self, descriptor: int, events: int) -> None:
        """Writes what fits, and lets the client send more. Input that has no reader is dropped."""
        chunk = self._input.chunks[0]
        taken = len(chunk)
        if not events & (select.POLLHUP | select.POLLERR):
            try:
                taken = os.write(descriptor, chunk)
            except BlockingIOError:
                return
            except OSError:
                pass
        self._input.remove(taken)
        limit = self._input.taken + INPUT_WINDOW
        if limit - self._input_limit >= INPUT_WINDOW // 8:  # one message serves many chunks
            self._input_limit = limit
            self._to_client += encode_message(input_limit=limit)

    def _poll(self, awaited: dict[int, int]) -> dict[int, int]:
        """Waits up to a tick, reads the link, and returns the events of each ready descriptor.

        Raises OSError if the client has closed the link, or has been silent for too long.
        """
        poller = select.poll()
        for descriptor, events in awaited.items():
            poller.register(descriptor, events)
        reading = select.POLLIN if self._input.size < MOST_INPUT_HELD else 0
        writing = select.POLLOUT if self._to_client else 0
        poller.register(self._socket, reading | writing)
        ready = dict(poller.poll(1000 * TICK))
        if ready.get(self._socket.fileno(), 0) & ~select.POLLOUT:
            self._receive()
        elif self._clock.read() > self._last_heard + self._lost_timeout:
            raise TimeoutError(f"it was silent for {self._lost_timeout} s")
        return ready

    def _receive(self) -> None:
        with suppress(BlockingIOError):
            data = self._socket.recv(8 * CHUNK)
            if not data:
                raise ConnectionError("it closed the connection")
            self._from_client += data
            self._last_heard = self._clock.read()

    def _send(self) -> None:
        if self._to_client:
            with suppress(BlockingIOError):
                sent = self._socket.send(self._to_client)
                del self._to_client[:sent]
