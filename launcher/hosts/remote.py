"""A host over ssh. Its bash processes are reused, so each call costs one round trip."""

from __future__ import annotations

import os
import secrets
import shlex
import socket
import subprocess
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from pathlib import Path

from launcher.errors import SshError
from launcher.hosts.base import Dial, FileFacts, Host, Output, T, Word
from launcher.hosts.openssh import Connection, ConnectionLost
from launcher.util.paths import shell_code
from launcher.util.retry import Retrying

_SHELL_START_SECONDS = 90
_READ_TIMEOUT_SECONDS = 180
_FIRST_BYTES = 1 << 16
# Marks a script whose answer is sent in one write. ssh holds a second small packet back until
# the first has been acknowledged, which takes 40 ms even on a fast network.
_AT_ONCE = "# at once\n"
# Takes the first argument, which is `awaited_in`.
_IS_LISTED = """top=$1; shift
is_listed() { [[ -z $top || $1 != "$top"/* ]] || { is_listed "${1%/*}" && exists "$1"; }; }
"""
# Prints each file, then + or - for whether it was there, and then the mark. It starts no program,
# since there may be thousands.
_READ_FILES = """mark=$1 LC_ALL=C
show() { while IFS= read -rd '' part; do printf '%s\\0' "$part"; done; printf '%s+' "$part"; }
for f in "${@:2}"; do
  is_listed "$f" && [ -f "$f" ] && show <"$f" || printf -
  printf "$mark"
done"""
_GLOB = """is_listed "$1" || exit 0
IFS=; for f in "$1"/$2; do [ ! -e "$f" ] || printf "%s\\0" "$f"; done"""
# Opening a file makes NFS refresh its size and time.
_STAT_FILES = """for f; do is_listed "$f" && [ -f "$f" ] && : <"$f" && printf '%s\\0' "$f"; done |
  LC_ALL=C xargs -0r stat -L --printf '%s %.9Y %n\\0' --"""
# Joins stdin and stdout to a TCP port, and ends when either side does.
RELAY = """exec 3<>"/dev/tcp/$1/$2" || exit
{ cat >&3; kill $$; } <&0 >/dev/null 2>&1 &
exec cat <&3"""


class SshHost(Host):
    """Runs commands and accesses files over ssh, and retries while the connection is down."""

    poll_factor = 3.0

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.ssh = connection.destination
        self._idle: list[socket.socket] = []
        self._retrying = Retrying(self.ssh, lambda: connection.has_worked)

    @cached_property
    def environ(self) -> Mapping[str, str]:
        entries = [os.fsdecode(entry) for entry in self.check_output("env -0").split(b"\0")]
        return {name: value for name, _, value in (entry.partition("=") for entry in entries)}

    @property
    def needs_login(self) -> bool:
        return not self.connection.has_worked

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        mark = secrets.token_hex(16)
        line = _framed_call(script, arguments, len(data), mark)
        try:
            shell = self._idle.pop()
        except IndexError:
            shell = self._start_bash("-l")
        try:
            shell.settimeout(_READ_TIMEOUT_SECONDS if self.connection.is_borrowed else None)
            # A short input goes with its command, for the reason given at _AT_ONCE.
            shell.sendall(os.fsencode(line) + data[:_FIRST_BYTES])
            shell.sendall(memoryview(data)[_FIRST_BYTES:])
            rest = yield from _read_until(shell, mark.encode())
            code, _, stderr = b"".join(_read_until(shell, mark.encode(), rest)).partition(b" ")
        except BaseException as error:
            shell.close()  # its unread output would corrupt the next call
            if self._may_be_dead(error):
                self.connection.move_on()
            if isinstance(error, OSError):
                raise ConnectionLost(f"lost the connection to {self.ssh}") from None
            raise
        self._idle.append(shell)
        return int(code), stderr.decode(errors="replace")

    def retry(self, action: Callable[[], T]) -> T:
        return self._retrying.retry(action)

    def without_deadline(self) -> AbstractContextManager[None]:
        return self._retrying.without_deadline()

    def read(self, *paths: Path, awaited_in: Path | None = None) -> list[bytes | None]:
        mark = secrets.token_hex(16)
        output = self.check_output(_listing(_READ_FILES), awaited_in or "", mark, *paths)
        parts = output.split(mark.encode())[:-1]
        return [part[:-1] if part.endswith(b"+") else None for part in parts]

    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        start = f"+{offset + 1}" if offset >= 0 else -offset
        script = '[ -f "$1" ] && tail -c "$2" "$1" | head -c "$3"'
        return self.shell(script, path, start, limit).stdout

    def write(self, path: Path, data: bytes) -> None:
        # The data is an argument, so that a dropped connection cannot leave half a file.
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        script = 'mkdir -p "${1%/*}"; printf %s "$3" >"$1"; mv -f "$1" "$2"'
        self.check_output(script, draft, path, os.fsdecode(data))

    def glob(self, folder: Path, pattern: str, awaited_in: Path | None = None) -> list[Path]:
        names = self.check_output(_listing(_GLOB), awaited_in or "", folder, pattern).split(b"\0")
        return [Path(os.fsdecode(name)) for name in names if name]

    def stat(self, *paths: Path, awaited_in: Path | None = None) -> dict[Path, FileFacts]:
        output = self.shell(_listing(_STAT_FILES), awaited_in or "", *paths).stdout
        rows = (os.fsdecode(row).split(" ", 2) for row in output.split(b"\0") if row)
        return {Path(name): FileFacts(int(size), float(time)) for size, time, name in rows}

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
        """Starts a bash that reads commands from the socket, and skips its profiles' output."""
        mark = secrets.token_hex(16)
        # This syntax also works if the login shell is tcsh or fish.
        command = shlex.join(["bash", *options, "-c", f"printf {mark}; exec bash --norc"])
        with tempfile.TemporaryFile() as errors:
            shell = self.connection.start(command=command, errors=errors.fileno())
            shell.settimeout(_SHELL_START_SECONDS)
            try:
                # Each space acknowledges a packet, for the reason given at _AT_ONCE.
                shell.sendall(b" ")
                greeting = _read_until(shell, mark.encode())
                if any(greeting):
                    shell.sendall(b" ")
                for _ in greeting:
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
                raise self._bash_start_error(error) from None
        shell.settimeout(None)
        return shell

    def _may_be_dead(self, error: BaseException) -> bool:
        """Returns whether the user's own connection, which may lack keepalives, timed out."""
        return isinstance(error, TimeoutError) and self.connection.is_borrowed

    def _bash_start_error(self, error: OSError) -> SshError:
        if isinstance(error, TimeoutError) or self.connection.is_open():
            return SshError(
                f"{self.ssh} let us in, but bash did not start there",
                hint=f"see that `ssh {self.ssh} bash -lc true` ends without asking anything",
            )
        return ConnectionLost(f"lost the connection to {self.ssh}")


def call(script: str, arguments: Sequence[Word]) -> str:
    """Returns one bash command that runs `script`. A syntax error in it cannot affect the shell."""
    return f"set -- {shlex.join(map(str, arguments))}; eval {shlex.quote(script)}"


@cache
def _listing(script: str) -> str:
    """Gives a script the function `is_listed`."""
    return _AT_ONCE + shell_code("lib/exists.sh") + _IS_LISTED + script


def _framed_call(script: str, arguments: Sequence[Word], input_size: int, mark: str) -> str:
    """Returns a command whose output is stdout, `mark`, the exit code, stderr and `mark` again."""
    work = f"({call(script, arguments)}) 3>&-"
    if input_size:
        # Input that the script leaves unread must not be taken for the next command.
        read = f"dd bs=1M iflag=count_bytes,fullblock count={input_size} status=none"
        work = f"{read} | {{ {work}; _code=$?; cat >/dev/null; exit $_code; }}"
    else:
        work += " </dev/null"
    capture = f"_said=$({{ {work}; }} 2>&1 >&3)"
    joined = " | dd bs=1M iflag=fullblock status=none" if _AT_ONCE in script else ""
    return f"{{ {capture}; printf '{mark}%s %s{mark}' $? \"$_said\"; }} 3>&1{joined}\n"


def hand_over(shell: socket.socket, script: str, arguments: Sequence[Word]) -> socket.socket:
    """Runs `script` as the shell's last command, and returns the socket as its stdin and stdout."""
    shell.sendall(os.fsencode(f"{call(script, arguments)}; exit\n"))
    return shell


def _read_until(
    source: socket.socket, mark: bytes, buffer: bytes = b""
) -> Generator[bytes, None, bytes]:
    """Yields what comes before the mark, and returns what was read after it."""
    while True:
        before, found, after = buffer.partition(mark)
        if found:
            yield before
            return after
        # Only a suffix that may begin the mark is held back, so that output streams promptly.
        kept = next((n for n in range(len(mark) - 1, 0, -1) if buffer.endswith(mark[:n])), 0)
        yield buffer[: len(buffer) - kept]
        chunk = source.recv(1 << 18)
        if not chunk:
            raise ConnectionError
        buffer = buffer[len(buffer) - kept :] + chunk
