"""Gives the processes of a job what is their own: its code, its folders and its variables.

Ray would put the variables on command lines, where other users can read them, and would run jobs
in a shared, temporary folder. So Ray carries only a ticket, and the node's agent has the rest.
An `exec` has a ticket too, which stands for its code alone.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from typing import Any

_RAYS_HOOK = "RAY_RUNTIME_ENV_HOOK"
_USERS_HOOK = "LAUNCHER_RUNTIME_ENV_HOOK"
_CONTEXT = b"--serialized-runtime-env-context="
_tickets: dict[str, str] = {}  # that of this process's `exec`, by its variable


def activate(agent_socket: str, ticket_variable: str, code_variable: str, code_mark: str) -> None:
    """Makes this Python one of its job's, unless its parent was that already."""
    before = dict(os.environ)
    is_setup = getattr(sys, "argv", [""])[0].endswith("/setup_worker.py")
    words = _skip_setup(ticket_variable) if is_setup else []
    ticket = os.environ.get(ticket_variable)
    code = os.path.basename(os.environ.get(code_variable, ""))
    if not ticket and code.startswith(code_mark):
        _offer_to_ray(ticket_variable, code)
    if not ticket or (os.environ.get(f"{ticket_variable}_USED") == ticket and not words):
        return
    try:
        os.environ.pop(code_variable, None)
        workdir = _take_variables(agent_socket, ticket)
        os.environ[f"{ticket_variable}_USED"] = ticket
        # Others, such as LD_LIBRARY_PATH, may count only as a program starts.
        changed = (name for name, _ in os.environ.items() - before.items())
        has_only_ours = all(name.startswith(("LAUNCHER_", "RAY_")) for name in changed)
        if workdir:
            _enter_folder(workdir)
        if not (words and has_only_ours and _run_in_this_process(words)):
            os.execv(sys.executable, [*(words or _words_in("/proc/self/cmdline"))])
    except (OSError, ValueError) as error:  # Python would print it, and run the job regardless
        print(f"launcher cannot set up this job: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def with_ticket(runtime_env: Any) -> Any:
    """Is called by `ray.init`, and adds this `exec`'s ticket to the runtime environment."""
    if os.environ.get(_USERS_HOOK):
        from importlib import import_module

        module, _, function = os.environ[_USERS_HOOK].rpartition(".")
        runtime_env = getattr(import_module(module), function)(runtime_env)
    # What this returns takes the place of the environment in the caller's JobConfig.
    frame: Any = sys._getframe(1)
    while frame and not runtime_env:
        runtime_env = getattr(frame.f_locals.get("job_config"), "runtime_env", None)
        frame = frame.f_back if frame.f_code.co_name != "init" else None
    given = dict(runtime_env or {})
    return {**given, "env_vars": {**(given.get("env_vars") or {}), **_tickets}}


def _offer_to_ray(ticket_variable: str, ticket: str) -> None:
    _tickets[ticket_variable] = ticket
    ours = f"{__name__}.{with_ticket.__name__}"
    if os.environ.get(_RAYS_HOOK, ours) != ours:
        os.environ[_USERS_HOOK] = os.environ[_RAYS_HOOK]
    os.environ[_RAYS_HOOK] = ours


def _skip_setup(ticket_variable: str) -> list[bytes]:
    """Returns the worker's own command, if all that Ray would do first is to set variables.

    Ray's script for that imports Ray, which would nearly double the start of each worker.
    """
    import json

    python, script, *words = _words_in("/proc/self/cmdline")
    contexts = [word for word in words if word.startswith(_CONTEXT)]
    if (
        os.fsdecode(script) != sys.argv[0]
        or len(contexts) != 1
        or b"--language=PYTHON" not in words
    ):
        return []
    context = json.loads(contexts[0][len(_CONTEXT) :])
    variables = context.pop("env_vars", None) or {}
    is_this_python = context.pop("py_executable", None) == sys.executable
    is_plain = is_this_python and not any(context.values())
    if not is_plain or ticket_variable not in variables or "$" in "".join(variables.values()):
        return []
    os.environ.update(variables)
    return [python, *(word for word in words if word not in (*contexts, b"--language=PYTHON"))]


class _OtherScript:
    """Python asks the path hooks whether its script is an archive, and runs their `__main__`."""

    def __init__(self, given: str) -> None:
        self._given = given

    def claim(self, path: str) -> _OtherScript:
        if path != self._given:
            raise ImportError
        sys.path_hooks.remove(self.claim)
        return self

    def find_spec(self, name: str, _: object = None) -> Any:
        if name != "__main__":
            return None
        from importlib.util import spec_from_file_location

        sys.path[0] = os.path.dirname(sys.argv[0])
        return spec_from_file_location(name, sys.argv[0])


def _run_in_this_process(words: list[bytes]) -> bool:
    """Spares a worker a second start of Python. Returns False if it needs other options."""
    arguments = [os.fsdecode(word) for word in words[1:]]
    if arguments[0] == "-s" and sys.flags.no_user_site:
        del arguments[0]
    if arguments[0].startswith("-"):
        return False
    sys.path_hooks.insert(0, _OtherScript(sys.argv[0]).claim)
    sys.argv[:] = arguments
    return True


def _take_variables(agent_socket: str, ticket: str) -> str:
    """Sets the job's variables, and returns the folder that this process should work in, if any."""
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(agent_socket)
        agent.sendall(f"{ticket}\n".encode())
        job = json.load(agent.makefile("rb"))
    if "failure" in job:
        raise OSError(job["failure"])
    if sys.argv[0] in ("-c", "-m"):  # it is none of Ray's workers, but the installer for --pip
        os.environ.update(job["variables"])
        if job["workdir"]:
            os.environ["RAY_RUNTIME_ENV_CREATE_WORKING_DIR"] = job["workdir"]
        return ""
    # What a task's own runtime environment has changed stays as it is.
    raylets = {os.fsdecode(word) for word in _words_in(f"/proc/{os.getppid()}/environ")}
    for name, value in job["variables"].items():
        if name not in os.environ or f"{name}={os.environ[name]}" in raylets:
            os.environ[name] = value
    return "" if "/runtime_resources/" in os.getcwd() else str(job["workdir"])


def _enter_folder(workdir: str) -> None:
    os.chdir(workdir)
    sys.path.insert(0, workdir)
    os.environ["PWD"] = workdir
    os.environ["PYTHONPATH"] = ":".join(filter(None, [workdir, os.environ.get("PYTHONPATH")]))


def _words_in(path: str) -> list[bytes]:
    with open(path, "rb") as file:
        return file.read().split(b"\0")[:-1]
