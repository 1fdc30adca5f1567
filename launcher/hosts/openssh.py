"""An OpenSSH master connection, which later commands and processes share to log in only once."""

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

from launcher.errors import ConfigError, SshError, TransientError, last_lines
from launcher.hosts.local import has_terminal, on_socket
from launcher.util.progress import log, paused_bars
from launcher.util.subprocess import run_program

_CONTROL_PERSIST = "30m"
_MAX_CONNECTIONS = 12
_REFUSED = r"Permission denied|Too many authentication|Authentication failed"
_UNTRUSTED = r"Host key verification failed|IDENTIFICATION HAS CHANGED"
_NETWORK_ERROR = r"ssh: |kex_exchange|Connection (closed|reset|timed)|channel \d|stdio forwarding"


class ConnectionLost(SshError, TransientError):
    """The host did not answer, or stopped answering."""


class Connection:
    """A multiplexed ssh connection, which logs in when it is first used.

    Attributes:
        destination: The host, as `ssh` takes it.
        has_worked: Whether a login has succeeded in this process.
        is_borrowed: Whether the master connection is the user's own, from their ControlPath.
    """

    def __init__(
        self, destination: str, via: Connection | None = None, send: Mapping[str, str] | None = None
    ) -> None:
        """`via` is a connection to jump through, and `send` has variables for SendEnv."""
        if not re.fullmatch(r"[^\s\0-][^\s\0]*", destination):
            raise ConfigError(f"{destination!r} is no host for ssh", hint="--ssh USER@HOST")
        self.destination = destination
        self.has_worked = False
        self._via = via
        self._send_env = send or {}
        self._control_socket = ""
        self._index = 0
        self.is_borrowed = False
        self._failure: tuple[float, SshError] | None = None

    def start(
        self, *options: str, command: str = "", errors: int = subprocess.DEVNULL
    ) -> socket.socket:
        """Opens a new channel, and returns a socket for its stdin and stdout."""
        return on_socket(self.argv("-T", *options, command=command), self.env, errors)

    def argv(self, *options: str, command: str = "") -> list[str]:
        """Logs in if needed, and returns an ssh command that uses the master connection."""
        self.ensure()
        # If the master has just exited, these make ssh fail instead of asking for a password.
        shared = _options(
            ControlMaster="no",
            ProxyCommand="false",
            ClearAllForwardings="yes",
            RemoteCommand="none",
            LogLevel="ERROR",
        )
        shared += [f"-oSendEnv={name}" for name in self._send_env]
        words = [
            "ssh",
            "-S",
            _escape_percent(self._control_socket),
            *shared,
            *options,
            "--",
            self.destination,
        ]
        return [*words, command] if command else words

    @property
    def env(self) -> dict[str, str]:
        """The environment in which to run the command from `argv`."""
        return {**os.environ, **self._send_env}

    def move_on(self) -> bool:
        """Switches to another master connection, since sshd allows ten sessions on each.

        Returns False once the limit on connections is reached.
        """
        self._control_socket = ""
        self._index += 1
        return self._index < _MAX_CONNECTIONS

    def is_open(self) -> bool:
        """Returns whether the master stays up for a second, as a broken one exits slowly."""
        for _ in range(10):
            if not _is_listening(self._control_socket):
                return False
            time.sleep(0.1)
        return True

    def ensure(self) -> None:
        """Logs in, unless a master connection of launcher's or the user's is open.

        Raises SshError if the host is unreachable or refuses the login, or if the login needs a
        password and there is no terminal.
        """
        if self._control_socket and _is_listening(self._control_socket):
            return
        # A failure is remembered briefly, so that listing many clusters prompts only once.
        if self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1]
        ours = self._control_path()
        theirs = "" if self._send_env or self._index else self._settings.get("controlpath", "")
        self.is_borrowed = bool(theirs) and _is_listening(theirs)
        self._control_socket = theirs if self.is_borrowed else ours
        if not (self.is_borrowed or _is_listening(ours)):
            self._log_in_once()
        self.has_worked = True

    def _log_in_once(self) -> None:
        """Of several processes that find no master connection, only the first logs in."""
        from filelock import FileLock  # it imports asyncio, which would slow every command

        try:
            with FileLock(f"{self._control_socket}.lock"):
                if not _is_listening(self._control_socket):
                    self._log_in()
        except SshError as error:
            if not self.has_worked:
                self._failure = (time.monotonic() + 5, error)
            raise

    def _control_path(self) -> str:
        """Returns the path of launcher's own control socket, which is the same in every process."""
        identity = [
            *(self._settings.get(key, "") for key in ("user", "hostname", "port", "proxyjump")),
            self.destination,
            self._via.destination if self._via else "",
            *self._send_env.values(),
            str(self._index),
        ]
        return str(_socket_folder() / hashlib.sha256(ascii(identity).encode()).hexdigest()[:16])

    @cached_property
    def _settings(self) -> dict[str, str]:
        """The destination's effective ssh configuration, from `ssh -G`."""
        argv = ["ssh", "-G", "--", self.destination]
        failure = f"cannot use ssh for {self.destination}"
        lines = run_program(argv, error=SshError, failure=failure).stdout.split("\n")
        return {key: value for key, _, value in (line.partition(" ") for line in lines)}

    def _log_in(self) -> None:
        can_prompt = has_terminal() or bool(os.environ.get("SSH_ASKPASS"))
        options = _options(
            ControlMaster="auto", ControlPersist=_CONTROL_PERSIST, RemoteCommand="none"
        )
        if self._settings.get("serveraliveinterval", "0") == "0":
            options += _options(ServerAliveInterval="15", ServerAliveCountMax="3")
        if self._settings.get("connecttimeout", "none") == "none":
            options += _options(ConnectTimeout="20")
        if self._via:
            onward = [_escape_percent(word) for word in self._via.argv("-W", "\0")]
            options += _options(ProxyCommand=shlex.join(onward).replace("\0", "[%h]:%p"))
            options += _options(User=self._via._settings.get("user", ""))
        # The master forwards only the variables that its own SendEnv names.
        options += [f"-oSendEnv={name}" for name in self._send_env]
        if not can_prompt:
            options += _options(BatchMode="yes")
        if not self.has_worked:
            log.info("Connecting to %s", self.destination)
        ssh = [
            "ssh",
            "-fNT",
            "-S",
            _escape_percent(self._control_socket),
            *options,
            "--",
            self.destination,
        ]
        with paused_bars():
            code, stderr = _authenticate(ssh, can_prompt)
        if code:
            raise self._login_error(stderr, can_prompt)

    def _login_error(self, stderr: str, can_prompt: bool) -> SshError:
        """Turns the output of a failed login into an error with a hint."""
        host = self.destination
        detail = last_lines(stderr, 6)
        if re.search(_UNTRUSTED, stderr):
            hint = f"`ssh {host}` in a terminal, to check its key"
            return SshError(f"the host key of {host} is not trusted", detail=detail, hint=hint)
        if not re.search(_REFUSED, stderr):
            hint = f"see that `ssh {host}` works; the site may need a VPN or a jump host"
            return ConnectionLost(f"cannot reach {host}", detail=detail, hint=hint)
        hint = f"check the user name and the key: `ssh {host}` must work"
        if not can_prompt and re.search("password|keyboard-interactive", stderr):
            detail += "\nthere is no terminal here to ask for a password or a code"
            hint = (
                "run a launcher command in a terminal first; "
                f"its login lasts {_CONTROL_PERSIST} unused"
            )
        return SshError(f"cannot log in to {host}", detail=detail, hint=hint)


def _authenticate(ssh: list[str], can_prompt: bool) -> tuple[int, str]:
    """Runs the ssh command that logs in, and returns its exit code and stderr."""
    # A jump host's ssh stays in this terminal's process group, and must outlast a Ctrl-C.
    argv = ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *ssh]
    stderr = ""
    # stderr goes to a file, because the backgrounded master would hold a pipe open.
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/stderr", "ab") as errors:
        child = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=not can_prompt,
        )
        try:
            with open(errors.name, errors="replace") as reader:
                while True:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(0.02)
                    for line in reader.readlines():
                        stderr += line
                        if can_prompt and not re.match(_NETWORK_ERROR, line):
                            sys.stderr.write(line)  # a banner may say how to get the code
                    if child.returncode is not None:
                        return child.returncode, stderr
        finally:
            child.terminate()
            child.wait()


def _options(**values: str) -> list[str]:
    return [f"-o{name}={value}" for name, value in values.items() if value]


def _escape_percent(text: str) -> str:
    return text.replace("%", "%%")


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(path)
        return True
    return False


def _socket_folder() -> Path:
    """Returns the private folder for control sockets, and creates it if needed."""
    # Not TMPDIR: a Mac's is too long for a socket, and a login is shared between all terminals.
    folder = Path(f"/tmp/launcher-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
        raise SshError(f"{folder} is not a private folder of yours", hint="have it removed")
    return folder
