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

from launcher.hosts.base import Dial, FileFacts, Host, Output, Word
from launcher.node.protocol.files import LocalFiles, lister
from launcher.node.protocol.wire import dial
from launcher.util.files import write_file


class LocalHost(Host):
    """Runs commands and accesses files on this machine."""

    @property
    def environ(self) -> Mapping[str, str]:
        return os.environ

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        with tempfile.TemporaryFile() as errors:
            pipe = subprocess.PIPE
            argv = _bash_argv(script, arguments)
            with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0) as child:
                assert child.stdin and child.stdout
                writer = threading.Thread(target=_write_stdin, args=(child, data), daemon=True)
                writer.start()
                while chunk := child.stdout.read(1 << 16):
                    yield chunk
                writer.join()
            errors.seek(0)
            return child.returncode, errors.read().decode(errors="replace")

    def read(self, *paths: Path, awaited_in: Path | None = None) -> list[bytes | None]:
        return LocalFiles(awaited_in).read_files(*paths)

    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        # NFS shows what another host has appended only after the file is opened again.
        try:
            with path.open("rb") as file:
                if offset < 0:
                    size = file.seek(0, os.SEEK_END)
                    offset = max(0, size + offset)
                file.seek(offset)
                return file.read(limit)
        except FileNotFoundError:
            return b""

    def write(self, path: Path, data: bytes) -> None:
        write_file(path, data)

    def glob(self, folder: Path, pattern: str, awaited_in: Path | None = None) -> list[Path]:
        with suppress(FileNotFoundError, NotADirectoryError):
            if lister(awaited_in)(folder):
                return list(folder.glob(pattern))
        return []

    def stat(self, *paths: Path, awaited_in: Path | None = None) -> dict[Path, FileFacts]:
        is_listed = lister(awaited_in)
        found = {}
        for path in paths:
            with suppress(OSError):
                if is_listed(path):
                    found[path] = _fresh_facts(path)
        return found

    def dials(self) -> list[Dial]:
        return [dial]

    def bash(self, script: str, *arguments: Word) -> socket.socket:
        return on_socket(_bash_argv(script, arguments))

    def attach(self, script: Path) -> int:
        with subprocess.Popen(["bash", script]) as child:
            while True:
                try:
                    return child.wait()
                except KeyboardInterrupt as interrupt:
                    # The terminal has sent its Ctrl-C to the command too, which may carry on.
                    if type(interrupt) is not KeyboardInterrupt or not has_terminal():
                        child.terminate()
                        child.wait()
                        raise


def _fresh_facts(path: Path) -> FileFacts:
    with path.open("rb") as file:  # which makes NFS look again
        status = os.fstat(file.fileno())
    return FileFacts(status.st_size, status.st_mtime)


def has_terminal() -> bool:
    """Returns whether this process is in a terminal's foreground, and so can prompt the user."""
    with suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def on_socket(
    argv: Sequence[str], env: Mapping[str, str] | None = None, errors: int = subprocess.DEVNULL
) -> socket.socket:
    """Starts a program in its own session, so that Ctrl-C does not reach it.

    Returns a socket that is connected to the program's stdin and stdout.
    """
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


def _bash_argv(script: str, arguments: Sequence[Word]) -> list[str]:
    # --norc, because a bash whose input is a socket believes that rshd started it.
    return ["bash", "--norc", "-c", f"set +eu\n{script}", "bash", *map(str, arguments)]


def _write_stdin(child: subprocess.Popen[bytes], data: bytes) -> None:
    assert child.stdin
    rest = memoryview(data)
    try:
        with child.stdin:
            while rest:
                written = child.stdin.write(rest)
                rest = rest[written:]
    except (OSError, ValueError):
        pass  # the child has exited, and its exit code says why
