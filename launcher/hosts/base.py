"""What every host can do. A site's host needs nothing but bash and the GNU tools."""

from __future__ import annotations

import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from launcher.errors import last_lines

T = TypeVar("T")
Word = str | int | Path
Dial = Callable[[str, int], socket.socket]
Output = Generator[bytes, None, tuple[int, str]]
_TIMED_OUT = 124


@dataclass(frozen=True)
class CommandResult:
    code: int
    stdout: bytes
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def complaint(self) -> str:
        return last_lines(self.text + self.stderr, 20) or f"it exited {self.code}"


class Gap(Exception):
    """A file is kept only from `offset` on."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Host(ABC):
    """A file that cannot be used is an OSError here as anywhere; a lost connection is not."""

    ssh = ""
    pace = 1.0  # how much more slowly than a local file its files are polled

    @property
    @abstractmethod
    def environ(self) -> Mapping[str, str]: ...

    @abstractmethod
    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        """Runs bash code once. Yields its stdout, and returns its code and stderr."""

    @abstractmethod
    def read(self, *paths: Path) -> list[bytes | None]:
        """Small files, in the order given and in one trip. A missing one is None."""

    @abstractmethod
    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        """A negative offset counts from the end. A missing file is an empty one."""

    @abstractmethod
    def write(self, path: Path, data: bytes) -> None:
        """Replaces a small file in one step."""

    @abstractmethod
    def glob(self, folder: Path, pattern: str) -> list[Path]: ...

    @abstractmethod
    def dials(self) -> list[Dial]:
        """The ways to open a TCP connection from this host, best first."""

    @abstractmethod
    def bash(self, script: str, *arguments: Word) -> socket.socket:
        """Starts bash code whose stdin and stdout are the socket returned."""

    @abstractmethod
    def attach(self, script: Path) -> int:
        """Runs a file of bash code on our own streams and terminal."""

    def retry(self, action: Callable[[], T]) -> T:
        """Calls `action`, and anew after each break in the connection."""
        return action()

    def patiently(self) -> AbstractContextManager[None]:
        """In this block, a lost connection is waited for without end."""
        return nullcontext()

    def shell(self, script: str, *arguments: Word, data: bytes = b"") -> CommandResult:
        """Runs bash code, which must do no harm if a break in the connection makes it run twice."""

        def collect() -> CommandResult:
            output, chunks = self.output(script, *arguments, data=data), []
            try:
                while True:
                    chunks.append(next(output))
            except StopIteration as end:
                return CommandResult(end.value[0], b"".join(chunks), end.value[1])

        return self.retry(collect)

    def check_output(self, script: str, *arguments: Word, data: bytes = b"") -> bytes:
        """As `shell`, for work on files: it stops at the first failure, which is an OSError."""
        done = self.shell(f"set -e -o pipefail\n{script}", *arguments, data=data)
        if done.code:
            raise self.failure(done.code, done.stderr)
        return done.stdout

    def stream(self, script: str, *arguments: Word, data: bytes = b"") -> Iterator[bytes]:
        """As `must`, for output too large to hold. It runs once."""
        code, said = yield from self.output(script, *arguments, data=data)
        if code:
            raise self.failure(code, said)

    def failure(self, code: int, said: str) -> OSError:
        where = f"on {self.ssh}: " if self.ssh else ""
        return OSError(where + (last_lines(said, 3) or f"bash exited {code}"))

    def run(self, argv: Sequence[Word], *, without: str = "", timeout: int = 120) -> CommandResult:
        """Runs a program, less the variables whose whole names match `without`."""
        hidden = [name for name in self.environ if without and re.fullmatch(without, name)]
        unset = [f"--unset={name}" for name in hidden]
        done = self.shell('exec env "$@"', *unset, "timeout", "--foreground", timeout, *argv)
        if done.code == _TIMED_OUT:
            return CommandResult(done.code, done.stdout, f"{argv[0]} timed out after {timeout} s")
        return done

    def has_program(self, *names: str) -> bool:
        """Whether any of them is on the PATH."""
        return not self.shell('for name; do type -P "$name" && exit; done', *names).code

    def tail(self, path: Path, lines: int) -> str:
        text = self.read_from(path, -16384, 16384).decode(errors="replace")
        return "\n".join(line[:400] for line in last_lines(text, lines).splitlines())
