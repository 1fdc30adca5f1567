"""A client's command on this node, and its usual kind, whose three streams are pipes."""

from __future__ import annotations

import os
import subprocess
from abc import ABC, abstractmethod
from typing import Sequence

from ..host.children import Child, Children
from ..protocol.wire import STDERR, STDOUT


def launch_error(argv: list[str], error: OSError) -> tuple[int, bytes]:
    """Returns the exit code and the message that a shell gives for a program that cannot start."""
    if isinstance(error, FileNotFoundError):
        return 127, os.fsencode(f"{argv[0]}: command not found\n")
    return 126, os.fsencode(f"{argv[0]}: {error.strerror}\n")


class LaunchError(Exception):
    """A command cannot start. The client is given this exit code and this message."""

    def __init__(self, code: int, message: bytes) -> None:
        self.code = code
        self.message = message


class Command(ABC):
    """What the relay needs of a command. The constructor starts it, or raises LaunchError."""

    child: Child
    stdin: int  # the descriptor that its input is written to
    outputs: dict[int, int]  # the descriptors that its output is read from, and their frame kinds

    @abstractmethod
    def resize(self, size: Sequence[int]) -> None:
        """Sets the rows and the columns of its terminal, if it has one."""

    @abstractmethod
    def is_busy(self) -> bool:
        """Returns whether it counts as work even while it has no input or output."""

    @abstractmethod
    def end_input(self, is_quiet: bool) -> None:
        """Is called again and again once all the input has been written.

        `is_quiet` says that the command has written nothing for a moment.
        """

    @abstractmethod
    def close(self) -> None:
        """Stops the command if it still runs, and closes its descriptors."""


class PipedCommand(Command):
    def __init__(self, argv: list[str], env: dict[str, str], children: Children) -> None:
        pipe = subprocess.PIPE
        try:
            self.child = children.spawn(argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise LaunchError(*launch_error(argv, error)) from None
        popen = self.child.popen
        assert popen and popen.stdin and popen.stdout and popen.stderr
        self.stdin = popen.stdin.fileno()
        self.outputs = {popen.stdout.fileno(): STDOUT, popen.stderr.fileno(): STDERR}
        self._input_pipe = popen.stdin
        self._pipes = (popen.stdin, popen.stdout, popen.stderr)
        self._children = children

    def resize(self, size: Sequence[int]) -> None:
        """Does nothing, since pipes have no size."""

    def is_busy(self) -> bool:
        return True

    def end_input(self, is_quiet: bool) -> None:
        self._input_pipe.close()

    def close(self) -> None:
        # The pipes close last, or the command could take a part of its input for the whole.
        if self.child.code is None:
            self._children.end_group(self.child, grace=4)
        for pipe in self._pipes:
            pipe.close()
