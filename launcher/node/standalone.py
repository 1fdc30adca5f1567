"""The agent's two jobs outside a cluster: for `launcher run`, and for `launcher stage`."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from . import network
from .attempt import load, publish
from .commands import launch_error
from .constants import NO_USAGE_REPORT
from .context import drop_foreign_packages, hide_launchers_venv
from .wire import Link, serve_forever


def run() -> None:
    """Becomes the command, with the variables that it would have in a cluster."""
    file = Path(sys.argv[1])
    order, env = load(file), dict(os.environ)
    file.unlink()  # it holds the values of --setenv
    drop_foreign_packages(env)
    hide_launchers_venv(env, Path(env["LAUNCHER_NODE_DIR"], "bin"))
    os.chdir(order["workdir"])
    env = {**order["defaults"], **env, **order["environment"], **NO_USAGE_REPORT}
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order["command"][0], order["command"], {**env, "PWD": order["workdir"]})
    except OSError as error:
        code, complaint = launch_error(order["command"], error)
        os.write(2, complaint)
        sys.exit(code)


def serve_job_shell() -> None:
    """Lets the user's own `launcher dashboard --job` into a PBS job, where ssh may be barred."""
    key, server = os.urandom(32).hex(), socket.create_server(("", 0))

    def serve(caller: socket.socket) -> None:
        with suppress(OSError), closing(Link(caller)) as link:
            link.authenticate(key, b"head", b"caller")
            subprocess.run(["bash", "--norc"], stdin=caller.fileno(), stdout=caller.fileno())

    os.umask(0o077)
    note = Path(sys.argv[1])
    note.parent.mkdir(parents=True, exist_ok=True)
    port = {"addresses": network.candidates(""), "port": server.getsockname()[1]}
    publish(note, {"version": 1, **port, "key": key})
    serve_forever(server, serve)
