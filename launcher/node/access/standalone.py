"""The agent's two roles outside a cluster: one for `launcher run`, and one for `launcher stage`."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from ..host import network, variables
from ..protocol import projects
from ..protocol.constants import NO_USAGE_REPORT
from ..protocol.files import load, publish
from ..protocol.wire import Link, serve_forever
from .commands import launch_error


def run() -> None:
    """Executes the command in the given JSON file, with a cluster's environment variables."""
    file = Path(sys.argv[1])
    request = load(file)
    file.unlink()  # it holds the values of --setenv
    setenv = request["environment"]
    os.chdir(request["workdir"])
    own = Path(os.environ["LAUNCHER_NODE_DIR"])
    env = variables.inherited(own / "bin", setenv, _warn)
    # With this mode, a plain ray.init() makes a token, and so keeps the login node's users out.
    env = {"RAY_AUTH_MODE": "token", **request["defaults"], **env, **setenv, **NO_USAGE_REPORT}
    env.update(projects.install(request["projects"], request["workdir"], own / "projects", env))
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(request["command"][0], request["command"], {**env, "PWD": request["workdir"]})
    except OSError as error:
        code, message = launch_error(request["command"], error)
        os.write(2, message)
        sys.exit(code)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def serve_job_shell() -> None:
    """Serves a shell in this job to `launcher dashboard --job`, for sites that forbid ssh to nodes.

    The port and its key are published in the file that the argument names, for the user alone.
    """
    key = os.urandom(32).hex()
    server = socket.create_server(("", 0))

    def serve(caller: socket.socket) -> None:
        with suppress(OSError), closing(Link(caller)) as link:
            link.authenticate(key, b"head", b"caller")
            subprocess.run(["bash", "--norc"], stdin=caller.fileno(), stdout=caller.fileno())

    os.umask(0o077)
    address_file = Path(sys.argv[1])
    address_file.parent.mkdir(parents=True, exist_ok=True)
    port = {"addresses": network.candidates(""), "port": server.getsockname()[1]}
    publish(address_file, {"version": 1, **port, "key": key})
    serve_forever(server, serve)
