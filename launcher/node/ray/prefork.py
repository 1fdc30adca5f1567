"""Forks Ray's Python daemons from a process that has imported Ray, to save each the import.

A spare is a process that is forked while there is still only one thread. It then waits to be told
which program to run.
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
from typing import IO, Any, Callable, NoReturn, TypedDict

from ..protocol.log import log

# The raylet starts this in place of each of Ray's agents. It passes its arguments to the forked
# agent, and exits when that does.
_AGENT_PLACEHOLDER = """import json, os, socket, sys
agent = socket.socket(socket.AF_UNIX)
agent.connect(sys.argv[1])
agent.sendall(json.dumps({"argv": sys.argv[2:], "env": dict(os.environ)}).encode() + b"\\n")
agent.recv(1)
sys.exit(1)
"""
_request_pipes: list[IO[str]] = []


class Program(TypedDict):
    """What a spare is told to run."""

    argv: list[str]
    env: dict[str, str]
    logs: list[str | None]  # the files for stdout and stderr; None leaves the stream as it is


def _do_nothing() -> None:
    pass


class Spare:
    """A forked process that waits for a program. It has the methods of Popen that Ray calls."""

    def __init__(
        self, run: Callable[[Program], object], prepare: Callable[[], object] = _do_nothing
    ) -> None:
        """Forks. The child calls `prepare` at once, and `run` when it is given a program."""
        reading, writing = os.pipe()
        self.returncode: int | None = None
        self._requests = open(writing, "w")  # noqa: SIM115
        _request_pipes.append(self._requests)

        def wait_and_run() -> None:
            # A spare would never see the end of its pipe while another held it open.
            for pipe in _request_pipes:
                pipe.close()
            prepare()
            with open(reading) as requests:
                line = requests.readline()
            if line:
                run(json.loads(line))

        self.pid = _fork(wait_and_run)
        os.close(reading)

    def start(self, argv: list[str], options: dict[str, Any]) -> Spare:
        """Tells the spare what to run. `options` are the keyword arguments of Popen."""
        streams = [options.get("stdout"), options.get("stderr")]
        program: Program = {
            "argv": argv,
            "env": options.get("env") or dict(os.environ),
            "logs": [_path_of(stream) for stream in streams],
        }
        with self._requests:
            print(json.dumps(program), file=self._requests)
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


def run_script(program: Program, before: Callable[[], object] = _do_nothing) -> None:
    """Does in this process what `python SCRIPT ARGUMENTS` would, calling `before` just ahead."""
    _apply_environment(program)
    words = program["argv"][1:]
    script_at = next(position for position, word in enumerate(words) if not word.startswith("-"))
    sys.argv = words[script_at:]
    python_path = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path]
    sys.path[:1] = [os.path.dirname(sys.argv[0]), *python_path]
    _set_title(f"ray::{Path(sys.argv[0]).stem}")
    before()
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_dashboard(program: Program) -> None:
    run_script(program, _fork_forkserver)


def raylet_with_agents(folder: Path) -> Spare:
    """Returns a spare that forks Ray's two agents, and later executes the raylet.

    The agents look for the raylet among their ancestors, so their parent has to become it.
    """
    placeholder = folder / "agent-link.py"
    placeholder.write_text(_AGENT_PLACEHOLDER)
    sockets = {
        "--dashboard_agent_command=": str(folder / "das"),
        "--runtime_env_agent_command=": str(folder / "run"),
    }
    agents: dict[str, int] = {}

    def fork_agents() -> None:
        for flag, path in sockets.items():
            Path(path).unlink(missing_ok=True)  # left by a start that timed out
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(path)
                server.listen()
                agents[flag] = _fork(lambda: _run_agent(server))

    def run_raylet(program: Program) -> None:
        argv = program["argv"]
        for flag, path in sockets.items():
            if not any(word.startswith(flag) for word in argv):
                log(f"this Ray lacks the raylet's {flag[:-1]}, so that agent is not forked")
                os.kill(agents[flag], signal.SIGKILL)
                os.waitpid(agents[flag], 0)
            prefix = subprocess.list2cmdline([sys.executable, "-IS", str(placeholder), path])
            argv = [
                f"{flag}{prefix} {word[len(flag) :]}" if word.startswith(flag) else word
                for word in argv
            ]
        _apply_environment(program)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        os.execve(argv[0], argv, program["env"])

    return Spare(run_raylet, fork_agents)


def _run_agent(server: socket.socket) -> None:
    """Waits for the raylet to start the placeholder, and runs the agent with its arguments."""
    with server:
        placeholder = server.accept()[0]
    with placeholder, placeholder.makefile() as requests:
        program: Program = json.loads(requests.readline())
        # The raylet's pipe for this check leads to the placeholder, so the agent polls its parent.
        program["env"]["RAY_enable_pipe_based_agent_to_parent_health_check"] = "0"
        program["logs"] = [os.devnull, os.devnull]
        run_script(program)


def _fork_forkserver() -> None:
    """Forks the server that starts the dashboard's modules, so that it need not import them."""
    from multiprocessing import forkserver, util

    if not hasattr(util, "spawnv_passfds"):
        log("this Python lacks multiprocessing.util.spawnv_passfds, so no fork server is forked")
        return
    spawn: Any = util.spawnv_passfds

    def fork_instead(path: object, argv: list[str], kept: list[int]) -> int:
        def serve() -> None:
            util.spawnv_passfds = spawn
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
                with suppress(OSError):
                    os.close(descriptor)
            exec(argv[-1], {})

        return _fork(serve) if "forkserver" in argv[-1] else int(spawn(path, argv, kept))

    util.spawnv_passfds = fork_instead  # type: ignore[assignment]
    try:
        forkserver.ensure_running()
    finally:
        util.spawnv_passfds = spawn


def _path_of(stream: Any) -> str | None:
    """Returns the file that a value for Popen's stdout or stderr stands for."""
    if stream == subprocess.DEVNULL:
        return os.devnull
    return stream.name if stream else None


def _apply_environment(program: Program) -> None:
    """Gives this process the program's environment variables, streams and signal mask."""
    env = program["env"]
    for name in set(os.environ) - set(env):
        del os.environ[name]
    os.environ.update({name: value for name, value in env.items() if os.environ.get(name) != value})
    for descriptor, path in enumerate([os.devnull, *program["logs"]]):
        if path:
            with open(path, "ab" if descriptor else "rb") as file:
                os.dup2(file.fileno(), descriptor)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # as Ray does for its daemons


def _set_title(title: str) -> None:
    """Sets the name that `ps` shows, if Ray has imported a module that can."""
    module = sys.modules.get("setproctitle") or sys.modules.get("ray._raylet")
    set_title = getattr(module, "setproctitle", None)
    if set_title:
        os.environ["SPT_NOENV"] = "1"  # a killed job's processes are found by their variables
        set_title(title)
        del os.environ["SPT_NOENV"]


def _fork(work: Callable[[], object]) -> int:
    """Calls `work` in a child process, and returns the child's ID."""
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
