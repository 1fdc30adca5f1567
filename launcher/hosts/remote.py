"""A host over ssh. One bash there answers call after call, so each costs one round trip."""

from __future__ import annotations

import os
import secrets
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from launcher.errors import SshError
from launcher.hosts.base import Dial, Host, Output, T, Word
from launcher.hosts.openssh import Connection, Dropped
from launcher.util.retry import Retrying

_SHELL_START_SECONDS = 90
_SILENT_SECONDS = 180
# Joins stdin and stdout to a TCP port, and ends when either side does.
RELAY = """exec 3<>"/dev/tcp/$1/$2" || exit
{ cat >&3; kill $$; } <&0 >/dev/null 2>&1 &
exec cat <&3"""


class Remote(Host):
    pace = 3.0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.ssh = connection.destination
        self._idle: list[socket.socket] = []
        self._retrying = Retrying(self.ssh, lambda: connection.has_worked)

    @cached_property
    def environ(self) -> Mapping[str, str]:
        entries = [os.fsdecode(entry) for entry in self.check_output("env -0").split(b"\0")]
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        mark = secrets.token_hex(16)
        work = f"({call(script, arguments)}) 3>&-"
        # Whatever the script leaves of its input must not be read as the next call.
        fed = f"head -c {len(data)} | {{ {work}; _code=$?; cat >/dev/null; exit $_code; }}"
        line = f"_said=$({{ {fed if data else work + ' </dev/null'}; }} 2>&1 >&3)"
        line = f"{{ {line}; printf '{mark}%s %s{mark}' $? \"$_said\"; }} 3>&1\n"
        try:
            shell = self._idle.pop()
        except IndexError:
            shell = self._start_bash("-l")
        try:
            shell.settimeout(_SILENT_SECONDS if self.connection.is_borrowed else None)
            shell.sendall(os.fsencode(line) + data)
            rest = yield from _until(shell, mark.encode())
            code, _, said = b"".join(_until(shell, mark.encode(), rest)).partition(b" ")
        except BaseException as error:
            shell.close()  # it is in the middle of an answer
            if self._may_be_dead(error):
                self.connection.move_on()
            if isinstance(error, OSError):
                raise Dropped(f"lost the connection to {self.ssh}") from None
            raise
        self._idle.append(shell)
        return int(code), said.decode(errors="replace")

    def retry(self, action: Callable[[], T]) -> T:
        return self._retrying.retry(action)

    def patiently(self) -> AbstractContextManager[None]:
        return self._retrying.patiently()

    def read(self, *paths: Path) -> list[bytes | None]:
        mark = secrets.token_hex(16)
        script = f'for f; do [ -f "$f" ] && cat "$f" && printf + || printf -; printf {mark}; done'
        parts = self.check_output(script, *paths).split(mark.encode())[:-1]
        return [part[:-1] if part.endswith(b"+") else None for part in parts]

    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        start = f"+{offset + 1}" if offset >= 0 else -offset
        return self.shell(
            '[ -f "$1" ] && tail -c "$2" "$1" | head -c "$3"', path, start, limit
        ).stdout

    def write(self, path: Path, data: bytes) -> None:
        # Part of the call itself, so that a cut connection cannot leave half of it.
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        script = 'mkdir -p "${1%/*}"; printf %s "$3" >"$1"; mv -f "$1" "$2"'
        self.check_output(script, draft, path, os.fsdecode(data))

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        script = 'IFS=; for f in "$1"/$2; do [ ! -e "$f" ] || printf "%s\\0" "$f"; done'
        return [
            Path(os.fsdecode(p))
            for p in self.check_output(script, folder, pattern).split(b"\0")
            if p
        ]

    def dials(self) -> list[Dial]:
        def forward(address: str, port: int) -> socket.socket:
            return self.connection.start("-W", f"[{address}]:{port}")

        def relay(address: str, port: int) -> socket.socket:
            return hand_over(self._start_bash(), RELAY, (address, port))

        return [forward, relay]  # many login hosts forbid forwarding

    def bash(self, script: str, *arguments: Word) -> socket.socket:
        return hand_over(self._start_bash("-l"), script, arguments)

    def attach(self, script: Path) -> int:
        terminal = "-t" if os.isatty(0) and os.isatty(1) else "-T"
        argv = self.connection.argv(terminal, command=shlex.join(["bash", str(script)]))
        return subprocess.run(argv, env=self.connection.env).returncode

    def _start_bash(self, *options: str) -> socket.socket:
        """A bash that reads its code from the socket. The mark ends what the profiles print."""
        mark = secrets.token_hex(16)
        # Plain enough for a login shell that is tcsh or fish.
        command = shlex.join(["bash", *options, "-c", f"printf {mark}; exec bash --norc"])
        with tempfile.TemporaryFile() as errors:
            shell = self.connection.start(command=command, errors=errors.fileno())
            shell.settimeout(_SHELL_START_SECONDS)
            try:
                for _ in _until(shell, mark.encode()):
                    pass
                shell.sendall(b"set +eu\n")
            except BaseException as error:
                shell.close()
                if not isinstance(error, OSError):
                    raise
                errors.seek(0)
                is_full = b"refused by peer" in errors.read()
                if (is_full or self._may_be_dead(error)) and self.connection.move_on():
                    return self._start_bash(*options)
                raise self._why_no_bash(error) from None
        shell.settimeout(None)
        return shell

    def _may_be_dead(self, error: BaseException) -> bool:
        """The user's own login may have no keepalives, and then a dead one just stays silent."""
        return isinstance(error, TimeoutError) and self.connection.is_borrowed

    def _why_no_bash(self, error: OSError) -> SshError:
        if isinstance(error, TimeoutError) or self.connection.is_open():
            return SshError(
                f"{self.ssh} let us in, but bash did not start there",
                hint=f"see that `ssh {self.ssh} bash -lc true` ends without asking anything",
            )
        return Dropped(f"lost the connection to {self.ssh}")


def call(script: str, arguments: Sequence[Word]) -> str:
    """Bash code with its arguments as one command, which no mistake in the code can break."""
    return f"set -- {shlex.join(map(str, arguments))}; eval {shlex.quote(script)}"


def hand_over(shell: socket.socket, script: str, arguments: Sequence[Word]) -> socket.socket:
    """Bash reads no further than the end of the command, so the rest is the script's input."""
    shell.sendall(os.fsencode(f"{call(script, arguments)}; exit\n"))
    return shell


def _until(source: socket.socket, mark: bytes, held: bytes = b"") -> Generator[bytes, None, bytes]:
    """Yields what comes before the mark, and returns what was read after it."""
    while True:
        before, found, after = held.partition(mark)
        if found:
            yield before
            return after
        # All but an end that may be the mark's beginning, so that progress is not held back.
        unsure = next((n for n in range(len(mark) - 1, 0, -1) if held.endswith(mark[:n])), 0)
        yield held[: len(held) - unsure]
        if not (chunk := source.recv(1 << 18)):
            raise ConnectionError
        held = held[len(held) - unsure :] + chunk
