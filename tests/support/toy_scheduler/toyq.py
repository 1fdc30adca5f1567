#!/usr/bin/env python3
"""A toy batch queue. Jobs run in the background on this host, and each "node" is a process.

A script asks for resources with the lines `#TOYQ --nodes=N` and `#TOYQ --seconds=N`.
A job's id is its process group. Its record is a file in SPOOL, which is removed when it ends.
"""

import argparse
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

MAX_NODES = 4
SPOOL = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "toyq"


def submit(args):
    """Queues a job script."""
    asked = dict(re.findall(r"^#TOYQ --(\w+)=(\d+)$", args.script.read_text(), re.MULTILINE))
    if int(asked["nodes"]) > MAX_NODES:
        sys.exit(f"toyq: the toy box holds only {MAX_NODES} nodes")
    SPOOL.mkdir(parents=True, exist_ok=True)
    log = args.log.open("a")
    if os.fork():
        os.wait()
        return
    # Forks twice, so that the job is announced only once it has a process group and a record.
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    job_id = str(os.getpid())
    write_record(job_id, "waiting", args.name)
    print(f"queued job {job_id}", flush=True)
    if os.fork():
        return
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        run_job(job_id, args, asked)
    finally:
        (SPOOL / job_id).unlink(missing_ok=True)


def run_job(job_id, args, asked):
    """Waits for the jobs in --after, then runs the script until it ends or is out of time."""
    while any((SPOOL / earlier).exists() for earlier in args.after):
        time.sleep(0.2)
    signal.signal(signal.SIGTERM, lambda *_: print("toyq: job cancelled", flush=True))
    write_record(job_id, "started", args.name)
    env = os.environ | {"TOYQ_NODES": asked["nodes"]}
    with subprocess.Popen(["bash", args.script], env=env) as script:
        try:
            script.wait(int(asked["seconds"]))
        except subprocess.TimeoutExpired:
            print("toyq: job is out of time", flush=True)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(0, signal.SIGTERM)


def write_record(job_id, state, name):
    draft = SPOOL / f".{job_id}"
    draft.write_text(f"{job_id} {state} {name}")
    draft.replace(SPOOL / job_id)


def list_jobs(args):
    """Prints "ID STATE NAME" for each job that has not ended."""
    for record in SPOOL.glob("[0-9]*"):
        with suppress(FileNotFoundError):
            print(record.read_text())


def cancel(args):
    """Sends SIGTERM to a job's processes, or SIGKILL with --force."""
    record = SPOOL / str(args.id)
    if record.exists():
        with suppress(ProcessLookupError):
            os.killpg(args.id, signal.SIGKILL if args.force else signal.SIGTERM)
        if args.force:
            record.unlink(missing_ok=True)


def each(args):
    """Inside a job, runs `COMMAND RANK HOSTNAME` on each node and waits for all of them."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # the nodes get it too, and then clean up
    ranks = range(int(os.environ["TOYQ_NODES"]))
    nodes = [subprocess.Popen([*args.command, str(rank), socket.gethostname()]) for rank in ranks]
    codes = [node.wait() for node in nodes]
    sys.exit(any(codes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(name, function):
        command = commands.add_parser(name, help=function.__doc__)
        command.set_defaults(run=function)
        return command

    command = add_command("submit", submit)
    command.add_argument("--name", required=True)
    command.add_argument("--log", required=True, type=Path)
    command.add_argument("--after", action="append", default=[], metavar="ID")
    command.add_argument("script", type=Path)
    add_command("list", list_jobs)
    command = add_command("cancel", cancel)
    command.add_argument("--force", action="store_true")
    command.add_argument("id", type=int)
    add_command("each", each).add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
