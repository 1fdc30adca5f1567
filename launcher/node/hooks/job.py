"""Gives the processes of a submitted job its working folder, its output folder and its variables.

Ray would put the variables on command lines, where other users can read them, and would run jobs
in a shared, temporary folder. So Ray carries only a ticket, and the node's agent has the rest.
"""

import os
import sys


def activate(agent_socket: str, ticket_variable: str, unwanted: str) -> None:
    """Starts this Python again as one of its job's, unless its parent was that already."""
    ticket = os.environ.get(ticket_variable)
    if not ticket or os.environ.get(f"{ticket_variable}_USED") == ticket:
        return
    try:
        _enter_job(agent_socket, ticket)
        os.environ[f"{ticket_variable}_USED"] = ticket
        os.environ.pop(unwanted, None)
        # Some variables, such as LD_LIBRARY_PATH, count only as a program starts.
        os.execv(sys.executable, [*_words_in("/proc/self/cmdline")])
    except (OSError, ValueError) as error:  # Python would print it, and run the job regardless
        print(f"launcher cannot set up this job: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _enter_job(agent_socket: str, ticket: str) -> None:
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
        return
    # What a task's own runtime environment has changed stays as it is.
    raylets = {os.fsdecode(word) for word in _words_in(f"/proc/{os.getppid()}/environ")}
    for name, value in job["variables"].items():
        if name not in os.environ or f"{name}={os.environ[name]}" in raylets:
            os.environ[name] = value
    if job["workdir"] and "/runtime_resources/" not in os.getcwd():
        os.chdir(job["workdir"])
        os.environ["PWD"] = job["workdir"]
        folders = [job["workdir"], os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = ":".join(filter(None, folders))


def _words_in(path: str) -> "list[bytes]":
    with open(path, "rb") as file:
        return file.read().split(b"\0")[:-1]
