"""A client's command on a pseudo-terminal."""

from __future__ import annotations

import fcntl
import os
import signal
import struct
import termios
from contextlib import suppress
from typing import Sequence

from ..host.children import Child, Children, session_members
from ..protocol.outcome import FAILURE_CODE
from ..protocol.schema import TerminalRequest
from ..protocol.wire import STDOUT
from .commands import Command, LaunchError, launch_error

_END_OF_FILE = b"\x04"  # Ctrl-D
_HANGUP_SECONDS = 3


class TerminalCommand(Command):
    """No process of its session outlives it."""

    def __init__(self, request: TerminalRequest, env: dict[str, str], children: Children) -> None:
        try:
            self._master, slave = os.openpty()
        except OSError as error:
            message = f"this node gives no terminal: {error.strerror}\r\n".encode()
            raise LaunchError(FAILURE_CODE, message) from None
        try:
            self.resize(request["size"])
            streams = {"stdin": slave, "stdout": slave, "stderr": slave}
            env = {**env, "TERM": request["term"]}
            self.child = children.spawn(request["argv"], _take_terminal, env=env, **streams)
        except OSError as error:
            os.close(self._master)
            code, message = launch_error(request["argv"], error)
            raise LaunchError(code, message.replace(b"\n", b"\r\n")) from None
        finally:
            os.close(slave)
        self.stdin = self._master
        self.outputs = {self._master: STDOUT}
        self._children = children
        self._is_shell = request["is_shell"]

    def resize(self, size: Sequence[int]) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def is_busy(self) -> bool:
        """A shell that waits at its prompt is not."""
        try:
            return not self._is_shell or os.tcgetpgrp(self._master) != self.child.pid
        except OSError:
            return True

    def end_input(self, is_quiet: bool) -> None:
        # It is repeated, because a program that changes the terminal's mode loses it.
        if is_quiet:
            with suppress(OSError):
                os.write(self._master, _END_OF_FILE)

    def close(self) -> None:
        os.close(self._master)
        _end_session(self.child, self._children)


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
