"""Forks Ray's Python daemons from a process that has imported Ray, so that none does it again.

A spare is forked while there is still one thread, and waits to be told which program to be.
"""

from __future__ import annotations

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable, NoReturn

# What the raylet starts in place of an agent: it hands over its arguments, and lasts as long.
_LINK = """import json, os, socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect(sys.argv[1])
agent.sendall(json.dumps({"argv": sys.argv[2:], "env": dict(os.environ)}).encode() + b"\\n")
agent.recv(1)
sys.exit(1)
"""
_order_pipes: list[IO[str]] = []


class Spare:
    """Once started, it is as much of a Popen as Ray uses."""

    def __init__(
        self, become: Callable[[Any], object], prepare: Callable[[], object] = int
    ) -> None:
        reading, writing = os.pipe()
        self.returncode: int | None = None
        self._orders = open(writing, "w")  # noqa: SIM115
        _order_pipes.append(self._orders)

        def wait_and_become() -> None:
            for pipe in _order_pipes:  # so that each spare sees the end of its own
                pipe.close()
            prepare()
            with open(reading) as orders:
                line = orders.readline()
            if line:
                become(json.loads(line))

        self.pid = _forked(wait_and_become)
        os.close(reading)

    def start(self, argv: list[str], options: dict[str, Any]) -> Spare:
        """`options` are Popen's."""
        streams = [options.get(name) for name in ("stdout", "stderr")]
        paths = [os.devnull if s == subprocess.DEVNULL else s and s.name for s in streams]
        with self._orders:
            print(
                json.dumps({"argv": argv, "env": options["env"], "logs": paths}), file=self._orders
            )
        return self

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float | None = None) -> int | None:
        if timeout is not None:
            self.kill()
        return self._reap(0)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    terminate = kill

    def _reap(self, flags: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            if pid:
                killed = os.WIFSIGNALED(status)
                self.returncode = -os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)
        return self.returncode


def run_script(order: dict[str, Any], before: Callable[[], object] = int) -> None:
    """Does what `python SCRIPT ARGUMENTS` would."""
    _take_on(order)
    words = order["argv"][1:]
    sys.argv = words[next(n for n, word in enumerate(words) if not word.startswith("-")) :]
    own = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path]
    sys.path[:1] = [os.path.dirname(sys.argv[0]), *own]
    _show_as(f"ray::{Path(sys.argv[0]).stem}")
    before()
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_dashboard(order: dict[str, Any]) -> None:
    run_script(order, _fork_forkserver)


def raylet_with_agents(folder: Path) -> Spare:
    """The agents look for the raylet among their parents, so their parent turns into it."""
    link = folder / "agent-link.py"
    link.write_text(_LINK)
    sockets = {
        f"--{name}_command=": str(folder / name[:3])
        for name in ("dashboard_agent", "runtime_env_agent")
    }

    def fork_agents() -> None:
        for path in sockets.values():
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(path)
                server.listen()
                _forked(lambda: _become_agent(server))

    def become_raylet(order: dict[str, Any]) -> None:
        _take_on(order)
        argv = order["argv"]
        for flag, path in sockets.items():
            words = subprocess.list2cmdline([sys.executable, "-IS", str(link), path])
            argv = [f"{flag}{words} {w[len(flag) :]}" if w.startswith(flag) else w for w in argv]
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        os.execve(argv[0], argv, order["env"])

    return Spare(become_raylet, fork_agents)


def _become_agent(server: socket.socket) -> None:
    with server:
        link = server.accept()[0]
    with link, link.makefile() as orders:
        order = json.loads(orders.readline())
        # The pipe that the raylet offers for this leads to the link, so it watches its parent.
        order["env"]["RAY_enable_pipe_based_agent_to_parent_health_check"] = "0"
        run_script({**order, "logs": [os.devnull] * 2})


def _fork_forkserver() -> None:
    """The dashboard's modules come from a fork server, which would import them all anew."""
    from multiprocessing import forkserver, util

    def fork(_: object, argv: list[str], kept: list[int]) -> int:
        def serve() -> None:
            util.spawnv_passfds = spawn
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
                with suppress(OSError):
                    os.close(descriptor)
            exec(argv[-1], {})

        return _forked(serve) if "forkserver" in argv[-1] else spawn(_, argv, kept)  # type: ignore[arg-type]

    spawn = util.spawnv_passfds
    util.spawnv_passfds = fork  # type: ignore[assignment]
    try:
        forkserver.ensure_running()
    finally:
        util.spawnv_passfds = spawn


def _take_on(order: dict[str, Any]) -> None:
    for name in set(os.environ) - set(order["env"]):
        del os.environ[name]
    os.environ.update({k: v for k, v in order["env"].items() if os.environ.get(k) != v})
    for descriptor, path in enumerate([os.devnull, *order["logs"]]):
        if path:
            with open(path, "ab" if descriptor else "rb") as file:
                os.dup2(file.fileno(), descriptor)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # as Ray does for its daemons


def _show_as(title: str) -> None:
    module = sys.modules.get("setproctitle") or sys.modules["ray._raylet"]
    os.environ["SPT_NOENV"] = "1"  # a killed job's processes are found by their variables
    with suppress(AttributeError):
        module.setproctitle(title)
    del os.environ["SPT_NOENV"]


def _forked(work: Callable[[], object]) -> int:
    return os.fork() or _work_and_exit(work)


def _work_and_exit(work: Callable[[], object]) -> NoReturn:
    code = 1
    try:
        work()
        code = 0
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
