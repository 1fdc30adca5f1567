"""Runs a client's command on a pseudo-terminal, and carries that over the connection."""

from __future__ import annotations

import fcntl
import json
import os
import select
import signal
import struct
import termios
import threading
import time
from contextlib import suppress
from typing import Callable, Sequence

from ..host.children import TICK, Child, Children, session_members
from ..protocol.attempt import FAILURE_CODE
from ..protocol.schema import TerminalRequest
from ..protocol.wire import CHUNK, MESSAGE, STDERR, STDOUT, Link
from .commands import launch_error

_END_OF_FILE = b"\x04"  # Ctrl-D
_HANGUP_SECONDS = 3


def serve_terminal(
    link: Link,
    request: TerminalRequest,
    env: dict[str, str],
    children: Children,
    note_work: Callable[[], None],
) -> None:
    """Runs the command, and then sends its exit code. No process of its session outlives it."""
    argv = request["argv"]
    try:
        master, slave = os.openpty()
    except OSError as error:
        _refuse(link, FAILURE_CODE, f"this node gives no terminal: {error.strerror}\n".encode())
        return
    terminal = _Terminal(link, master, note_work)
    try:
        terminal.resize(request["size"])
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        env = {**env, "TERM": request["term"]}
        child = children.spawn(argv, _take_terminal, env=env, **streams)
    except OSError as error:
        terminal.close()
        _refuse(link, *launch_error(argv, error))
        return
    finally:
        os.close(slave)
    feeder = threading.Thread(target=terminal.feed, daemon=True)
    feeder.start()
    try:
        terminal.relay_output(child, request["is_shell"])
    finally:
        terminal.close()
        _end_session(child, children)
    link.send_message(code=child.code)
    feeder.join(5)  # closing on unread input would reset the connection and lose the code


def _refuse(link: Link, code: int, message: bytes) -> None:
    link.send(STDERR, message.replace(b"\n", b"\r\n"))
    link.send_message(code=code)
    with suppress(OSError):  # closing on unread input would lose the code
        while True:
            link.receive()


def _take_terminal() -> None:
    """Runs in the child. Only a session's own terminal turns Ctrl-C into a signal."""
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # The job may have been started with these ignored, as by nohup.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


def _end_session(leader: Child, children: Children) -> None:
    def send(number: int) -> bool:
        members = session_members(leader.pid)
        for pid in members:
            with suppress(OSError):
                os.kill(pid, number)
        return bool(members)

    send(signal.SIGHUP)
    if not children.wait(lambda: not session_members(leader.pid), _HANGUP_SECONDS):
        children.wait(lambda: not send(signal.SIGKILL), _HANGUP_SECONDS)


class _Terminal:
    """The master side. Two threads use it, so it is never closed under either of them."""

    def __init__(self, link: Link, master: int, note_work: Callable[[], None]) -> None:
        self._link = link
        self._master = master
        self._note_work = note_work
        self._lock = threading.Lock()
        self._is_closed = False
        self._has_input_ended = False
        os.set_blocking(master, False)

    def resize(self, size: Sequence[int]) -> None:
        with self._lock:
            if not self._is_closed:
                fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            os.close(self._master)

    def feed(self) -> None:
        """Passes on what the client types, and its changes of size."""
        with suppress(OSError):
            while True:
                kind, data = self._link.receive()
                if kind == MESSAGE:
                    self.resize(json.loads(data)["size"])
                    continue
                self._has_input_ended = not data
                self._note_work()
                while data:
                    data = data[self._write(data) :]
                    if data:
                        time.sleep(TICK / 10)

    def relay_output(self, child: Child, is_shell: bool) -> None:
        """Sends the output until the child exits. Raises OSError if the client disconnects."""
        poller = select.poll()
        poller.register(self._master, select.POLLIN)
        poller.register(self._link.socket, select.POLLRDHUP)
        # Reads after the command has exited are limited, as a background child may write for ever.
        last_reads = 32
        while last_reads:
            has_ended = child.code is not None
            ready = [descriptor for descriptor, _ in poller.poll(0 if has_ended else 2000 * TICK)]
            if self._link.socket.fileno() in ready:
                raise ConnectionError
            data = self._read() if ready else b""
            if data:
                self._link.send(STDOUT, data)
            elif ready:  # nothing has the terminal open any more
                time.sleep(TICK)
            elif self._has_input_ended:
                # It is repeated, because a program that changes the terminal's mode loses it.
                self._write(_END_OF_FILE)
            if data or not (is_shell and self._is_at_prompt(child)):
                self._note_work()
            if has_ended:
                last_reads = last_reads - 1 if data else 0

    def _is_at_prompt(self, shell: Child) -> bool:
        try:
            return os.tcgetpgrp(self._master) == shell.pid
        except OSError:
            return False

    def _read(self) -> bytes:
        try:
            return os.read(self._master, CHUNK)
        except OSError:
            return b""

    def _write(self, data: bytes) -> int:
        """Returns how much of `data` has been dealt with. With nobody to read it, that is all."""
        with self._lock:
            try:
                return len(data) if self._is_closed else os.write(self._master, data)
            except BlockingIOError:
                return 0
            except OSError:
                return len(data)
