"""What every host can do. A site's host needs nothing but bash and the GNU tools."""

from __future__ import annotations

import os
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from launcher.errors import last_lines
from launcher.util.paths import shell_code

T = TypeVar("T")
Word = str | int | Path
# Opens a TCP connection to an address and a port.
Dial = Callable[[str, int], socket.socket]
# Yields a command's stdout in chunks, and returns its exit code and its stderr.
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
    def error_text(self) -> str:
        """The end of what the command printed, for an error's detail."""
        return last_lines(self.text + self.stderr, 20) or f"it exited {self.code}"


class FileFacts(NamedTuple):
    size: int
    modified: float  # in seconds since 1970


class Shell(ABC):
    """A place where bash code can be run."""

    ssh = ""  # the destination for ssh, or empty if ssh is not the way there

    @abstractmethod
    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        """Runs bash code once, with `data` as its stdin."""

    def retry(self, action: Callable[[], T]) -> T:
        """Calls `action`, and calls it again each time that the connection breaks."""
        return action()

    def shell(self, script: str, *arguments: Word, data: bytes = b"") -> CommandResult:
        """Runs bash code. It must be safe to repeat, as a broken connection is retried."""

        def collect() -> CommandResult:
            output = self.output(script, *arguments, data=data)
            chunks = []
            try:
                while True:
                    chunks.append(next(output))
            except StopIteration as end:
                code, stderr = end.value
                return CommandResult(code, b"".join(chunks), stderr)

        return self.retry(collect)

    def check_output(self, script: str, *arguments: Word, data: bytes = b"") -> bytes:
        """Like `shell`, but stops at the first command that fails and raises OSError."""
        result = self.shell(f"set -e -o pipefail\n{script}", *arguments, data=data)
        if result.code:
            raise self.failure(result.code, result.stderr)
        return result.stdout

    def stream(self, script: str, *arguments: Word, data: bytes = b"") -> Iterator[bytes]:
        """Like `check_output`, for output that is too large to hold. It is not retried."""
        code, stderr = yield from self.output(script, *arguments, data=data)
        if code:
            raise self.failure(code, stderr)

    def failure(self, code: int, stderr: str) -> OSError:
        where = f"on {self.ssh}: " if self.ssh else ""
        return OSError(where + (last_lines(stderr, 3) or f"bash exited {code}"))


class Host(Shell):
    """This machine, or a login node behind ssh.

    A file that cannot be used raises OSError, as it would here. A lost connection raises SshError.
    """

    poll_factor = 1.0  # how many times more slowly than a local file its files are polled

    @property
    @abstractmethod
    def environ(self) -> Mapping[str, str]:
        """The environment variables of a login shell there."""

    @abstractmethod
    def read(self, *paths: Path, awaited_in: Path | None = None) -> list[bytes | None]:
        """Reads small files, in the order given and in one round trip. A missing one is None.

        `awaited_in` is a folder in which other hosts may yet create them. Below it, names are
        looked for in listings, because NFS remembers for up to a minute that one was missing.
        """

    @abstractmethod
    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        """Reads part of a file. A negative offset counts from the end; a missing file is empty."""

    @abstractmethod
    def write(self, path: Path, data: bytes) -> None:
        """Replaces a small file in one step."""

    @abstractmethod
    def glob(self, folder: Path, pattern: str, awaited_in: Path | None = None) -> list[Path]:
        """The paths under `folder` that match `pattern`. See `read` for `awaited_in`."""

    @abstractmethod
    def stat(self, *paths: Path, awaited_in: Path | None = None) -> dict[Path, FileFacts]:
        """The size and the time of each of these files that exists. It looks as `read` does."""

    @abstractmethod
    def dials(self) -> list[Dial]:
        """The ways to open a TCP connection from this host, best first."""

    @abstractmethod
    def bash(self, script: str, *arguments: Word) -> socket.socket:
        """Starts bash code, and returns a socket that is its stdin and stdout."""

    @abstractmethod
    def attach(self, script: Path) -> int:
        """Runs a file of bash code on this process's streams, and returns its exit code."""

    @property
    def needs_login(self) -> bool:
        """Whether the next call would be this process's first over ssh."""
        return False

    def create(self, path: Path, data: bytes) -> bool:
        """Writes a small file unless it exists. Returns False if it holds another writer's data."""
        functions = shell_code("lib/outcome.sh")
        script = f'{functions}\nclaim_file "$1" "$2"; cat "$1"'
        result = self.shell(script, path, os.fsdecode(data))
        if result.code:
            raise self.failure(result.code, f"cannot write {path}")
        # An outcome on a full disk has a remark at its end.
        return result.stdout.startswith(data) if data else not result.stdout

    def remove(self, *paths: Path) -> None:
        """Removes files and folders. A missing one is no error."""
        self.check_output('rm -rf "$@"', *paths)

    def without_deadline(self) -> AbstractContextManager[None]:
        """Inside this block, a lost connection is retried without a time limit."""
        return nullcontext()

    def run(self, argv: Sequence[Word], *, without: str = "", timeout: int = 120) -> CommandResult:
        """Runs a program, without the environment variables whose whole names match `without`."""
        hidden = [name for name in self.environ if without and re.fullmatch(without, name)]
        unset = [f"--unset={name}" for name in hidden]
        result = self.shell('exec env "$@"', *unset, "timeout", "--foreground", timeout, *argv)
        if result.code == _TIMED_OUT:
            stderr = f"{argv[0]} timed out after {timeout} s"
            return CommandResult(result.code, result.stdout, stderr)
        return result

    def has_program(self, *names: str) -> bool:
        """Whether any of these programs is on the PATH."""
        return not self.shell('for name; do type -P "$name" && exit; done', *names).code

    @cached_property
    def user_id(self) -> int:
        return int(self.check_output('echo "$UID"'))

    def user_name(self) -> str:
        return self.check_output("id -un").decode().strip()

    def tail(self, path: Path, lines: int) -> str:
        """The last lines of a file, with long ones cut short."""
        text = self.read_from(path, -16384, 16384).decode(errors="replace")
        return "\n".join(line[:400] for line in last_lines(text, lines).splitlines())
