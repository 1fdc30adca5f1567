"""One login to a host with the system's OpenSSH, which later commands and processes share."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from launcher.errors import ConfigError, SshError, TransientError, last_lines
from launcher.hosts.local import has_terminal, on_socket
from launcher.util.progress import log, paused_bars
from launcher.util.subprocess import run_program

_KEPT_FOR = "30m"
_MOST_LOGINS = 12
_REFUSED = r"Permission denied|Too many authentication|Authentication failed"
_UNTRUSTED = r"Host key verification failed|IDENTIFICATION HAS CHANGED"
_NO_ANSWER = r"ssh: |kex_exchange|Connection (closed|reset|timed)|channel \d|stdio forwarding"


class Dropped(SshError, TransientError):
    """The host did not answer, or stopped answering."""


class Connection:
    def __init__(
        self, destination: str, via: Connection | None = None, send: Mapping[str, str] | None = None
    ) -> None:
        """`via` is the login that this host lies behind, and `send` holds variables for it."""
        if not re.fullmatch(r"[^\s\0-][^\s\0]*", destination):
            raise ConfigError(f"{destination!r} is no host for ssh", hint="--ssh USER@HOST")
        self.destination = destination
        self.has_worked = False
        self._via, self._send = via, send or {}
        self._socket, self._number = "", 0
        self.is_borrowed = False
        self._failure: tuple[float, SshError] | None = None

    def start(
        self, *options: str, command: str = "", errors: int = subprocess.DEVNULL
    ) -> socket.socket:
        """A further channel of the login, as a socket."""
        return on_socket(self.argv("-T", *options, command=command), self.env, errors)

    def argv(self, *options: str, command: str = "") -> list[str]:
        self.ensure()
        # Should the login end just now, this fails rather than asking for a password.
        shared = _options(
            ControlMaster="no",
            ProxyCommand="false",
            ClearAllForwardings="yes",
            RemoteCommand="none",
            LogLevel="ERROR",
        )
        shared += [f"-oSendEnv={name}" for name in self._send]
        words = ["ssh", "-S", _literal(self._socket), *shared, *options, "--", self.destination]
        return [*words, command] if command else words

    @property
    def env(self) -> dict[str, str]:
        return {**os.environ, **self._send}

    def move_on(self) -> bool:
        """Leaves this login to others for the next: sshd allows ten sessions on each."""
        self._socket, self._number = "", self._number + 1
        return self._number < _MOST_LOGINS

    def is_open(self) -> bool:
        """Whether the login still stands. One that is breaking takes a moment to go."""
        for _ in range(10):
            if not _answers(self._socket):
                return False
            time.sleep(0.1)
        return True

    def ensure(self) -> None:
        """Logs in, unless a login of ours or of the user's own is still open."""
        if self._socket and _answers(self._socket):
            return
        # One refusal stands for a while, so that a list of clusters asks only once.
        if self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1]
        who = [self._settings.get(key, "") for key in ("user", "hostname", "port", "proxyjump")]
        who += [self.destination, self._via.destination if self._via else "", *self._send.values()]
        who += [str(self._number)]
        ours = str(_socket_folder() / hashlib.sha256(ascii(who).encode()).hexdigest()[:16])
        with FileLock(f"{ours}.lock"):
            theirs = "" if self._send or self._number else self._settings.get("controlpath", "")
            self._socket = theirs if theirs and _answers(theirs) else ours
            self.is_borrowed = self._socket != ours
            try:
                if not _answers(self._socket):
                    self._log_in()
            except SshError as error:
                if not self.has_worked:
                    self._failure = (time.monotonic() + 5, error)
                raise
        self.has_worked = True

    @cached_property
    def _settings(self) -> dict[str, str]:
        """What ~/.ssh/config makes of the destination."""
        argv = ["ssh", "-G", "--", self.destination]
        said = run_program(argv, error=SshError, failure=f"cannot use ssh for {self.destination}")
        return {key: value for key, _, value in (x.partition(" ") for x in said.stdout.split("\n"))}

    def _log_in(self) -> None:
        can_ask = has_terminal() or bool(os.environ.get("SSH_ASKPASS"))
        options = _options(ControlMaster="auto", ControlPersist=_KEPT_FOR, RemoteCommand="none")
        if self._settings.get("serveraliveinterval", "0") == "0":
            options += _options(ServerAliveInterval="15", ServerAliveCountMax="3")
        if self._settings.get("connecttimeout", "none") == "none":
            options += _options(ConnectTimeout="20")
        if self._via:
            onward = [_literal(word) for word in self._via.argv("-W", "\0")]
            options += _options(ProxyCommand=shlex.join(onward).replace("\0", "[%h]:%p"))
            options += _options(User=self._via._settings.get("user", ""))
        # The login passes on only the variables that it was itself told of.
        options += [f"-oSendEnv={name}" for name in self._send]
        options += [] if can_ask else _options(BatchMode="yes")
        if not self.has_worked:
            log.info("Connecting to %s", self.destination)
        ssh = ["ssh", "-fNT", "-S", _literal(self._socket), *options, "--", self.destination]
        with paused_bars():
            code, said = _authenticate(ssh, can_ask)
        if code:
            raise self._explain(said, can_ask)

    def _explain(self, said: str, can_ask: bool) -> SshError:
        host, detail = self.destination, last_lines(said, 6)
        if re.search(_UNTRUSTED, said):
            hint = f"`ssh {host}` in a terminal, to check its key"
            return SshError(f"the host key of {host} is not trusted", detail=detail, hint=hint)
        if not re.search(_REFUSED, said):
            hint = f"see that `ssh {host}` works; the site may need a VPN or a jump host"
            return Dropped(f"cannot reach {host}", detail=detail, hint=hint)
        hint = f"check the user name and the key: `ssh {host}` must work"
        if not can_ask and re.search("password|keyboard-interactive", said):
            detail += "\nthere is no terminal here to ask for a password or a code"
            hint = f"run a launcher command in a terminal first; its login lasts {_KEPT_FOR} unused"
        return SshError(f"cannot log in to {host}", detail=detail, hint=hint)


def _authenticate(ssh: list[str], can_ask: bool) -> tuple[int, str]:
    # A jump host's ssh stays in this terminal's process group, and must outlast a Ctrl-C.
    argv = ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *ssh]
    nothing, said = subprocess.DEVNULL, ""
    # A file, since a pipe would be held open by what stays in the background.
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/said", "ab") as errors:
        child = subprocess.Popen(
            argv, stdin=nothing, stdout=nothing, stderr=errors, start_new_session=not can_ask
        )
        try:
            with open(errors.name, errors="replace") as reader:
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(0.02)
                    for line in reader.readlines():
                        said += line
                        if can_ask and not re.match(_NO_ANSWER, line):
                            sys.stderr.write(line)  # a banner may say how to get the code
                    if child.returncode is not None:
                        return child.returncode, said
        finally:
            child.terminate()
            child.wait()


def _options(**values: str) -> list[str]:
    return [f"-o{name}={value}" for name, value in values.items() if value]


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(path)
        return True
    return False


def _socket_folder() -> Path:
    # Not TMPDIR: a Mac's is too long for a socket, and a login is shared between all terminals.
    folder = Path(f"/tmp/launcher-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
        raise SshError(f"{folder} is not a private folder of yours", hint="have it removed")
    return folder
