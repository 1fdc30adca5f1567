"""This machine as a host."""

from __future__ import annotations

import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.hosts.base import Dial, Host, Output, Word
from launcher.node.wire import dial
from launcher.util.files import write_file


class Here(Host):
    @property
    def environ(self) -> Mapping[str, str]:
        return os.environ

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        with tempfile.TemporaryFile() as errors:
            pipe = subprocess.PIPE
            argv = _bash(script, arguments)
            with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0) as child:
                assert child.stdin and child.stdout
                feeder = threading.Thread(target=_feed, args=(child, data), daemon=True)
                feeder.start()
                while chunk := child.stdout.read(1 << 16):
                    yield chunk
                feeder.join()
            errors.seek(0)
            return child.returncode, errors.read().decode(errors="replace")

    def read(self, *paths: Path) -> list[bytes | None]:
        def contents(path: Path) -> bytes | None:
            try:
                return path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return None

        return [contents(path) for path in paths]

    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        # Opening it anew each time is what makes NFS show what another host has added.
        try:
            with path.open("rb") as file:
                file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
                return file.read(limit)
        except FileNotFoundError:
            return b""

    def write(self, path: Path, data: bytes) -> None:
        write_file(path, data)

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        return list(folder.glob(pattern))

    def dials(self) -> list[Dial]:
        return [dial]

    def bash(self, script: str, *arguments: Word) -> socket.socket:
        return on_socket(_bash(script, arguments))

    def attach(self, script: Path) -> int:
        with subprocess.Popen(["bash", script]) as child:
            while True:
                try:
                    return child.wait()
                except KeyboardInterrupt as signalled:
                    # The terminal has sent its Ctrl-C to the command too, which may carry on.
                    if type(signalled) is not KeyboardInterrupt or not has_terminal():
                        child.terminate()
                        child.wait()
                        raise


def has_terminal() -> bool:
    """Whether we are in a terminal's foreground. Behind it, asking would stop this process."""
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def on_socket(
    argv: Sequence[str], env: Mapping[str, str] | None = None, errors: int = subprocess.DEVNULL
) -> socket.socket:
    """Starts a program that talks through the socket returned, out of Ctrl-C's reach."""
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            argv,
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=errors,
            env=env,
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()
    return ours


def _bash(script: str, arguments: Sequence[Word]) -> list[str]:
    # --norc, because a bash whose input is a socket believes that rshd started it.
    return ["bash", "--norc", "-c", f"set +eu\n{script}", "bash", *map(str, arguments)]


def _feed(child: subprocess.Popen[bytes], data: bytes) -> None:
    assert child.stdin
    rest = memoryview(data)
    try:
        with child.stdin:
            while rest:
                rest = rest[child.stdin.write(rest) :]
    except (OSError, ValueError):
        pass  # it has ended, and its code says why
