"""The commands. Each returns its exit code, or raises a Refusal."""

import getopt
import json
import os
import select
import signal
import sys
from contextlib import suppress

from . import listing
from .resources import CAPACITY, NODE_TYPE, NODES
from .submission import submission
from .wire import SERVER, USER, Refusal, ask, receive, send

NO_HISTORY = "PBS is not configured to maintain job history"


def complain(message):
    print(f"{os.path.basename(sys.argv[0])}: {message}", file=sys.stderr)


def parse(words, letters):
    options, arguments = getopt.gnu_getopt(words, letters)
    return dict(options), arguments


def connect(code=162, message=None):
    settings = ask("configure", {})
    if not settings["answering"]:
        print("Connection refused", file=sys.stderr)
        if message:
            print(message, file=sys.stderr)
            sys.exit(code)
        raise Refusal(code, f"cannot connect to server {SERVER} (errno=15010)")
    return settings


def for_each(names, action):
    code = 0
    for name in names:
        try:
            action(name)
        except Refusal as refusal:
            code, message = refusal.args
            complain(message)
    return code


def qsub(words):
    attributes, script = submission(words)
    connect()
    print(ask("submit", attributes, script))


def qstat(words):
    options, names = parse(words, "BfF:Qwx")
    if "-f" not in options:
        raise Refusal(2, "conflicting options." if "-F" in options else "the stand-in needs -f")
    if "-B" in options:
        connect(255)
        return print(f"Server: {SERVER}\n    server_state = Active\n    default_queue = workq")
    if "-Q" in options:
        connect(255)
        queue = {"queue_type": "Execution", "enabled": "True", "started": "True"}
        test = {**queue, "resources_max": {"walltime": "00:25:00"}}
        queues = {"workq": queue, "test": test, "closed": {**queue, "enabled": "False"}}
        return print(json.dumps({"Queue": queues}))
    jobs, finished_too = {}, "-x" in options

    def look_up(name):
        if finished_too and not history:
            raise Refusal(0, f"{NO_HISTORY} {name}")
        try:
            jobs.update(ask("status", name, finished_too))
        except Refusal as refusal:
            if refusal.args[0] != 35:
                raise
            hint = "use -x or -H to obtain historical job information"
            raise Refusal(35, f"{name} Job has finished, {hint}") from None

    try:
        history = connect(255)["history"]
        if names:
            return for_each(names, look_up)
        for name in ask("job_names", finished_too):
            with suppress(Refusal):  # PBS lists all jobs in one step, so none ends in between
                look_up(name)
    finally:
        text = listing.as_json(jobs) if "-F" in options else listing.as_text(jobs, "-w" in options)
        print(text, end="")


def pbsnodes(words):
    if words != ["-a", "-F", "json"]:
        raise Refusal(2, "the stand-in needs -a -F json")
    connect()
    available = {**CAPACITY, "mem": f"{CAPACITY['mem']}kb", "node_type": NODE_TYPE}
    print(json.dumps({"nodes": {node: {"resources_available": available} for node in NODES}}))


def qselect(words):
    options, _ = parse(words, "u:N:x")
    if not connect()["history"] and "-x" in options:
        raise Refusal(0, NO_HISTORY)
    for name, job_name in ask("job_names", "-x" in options).items():
        if options.get("-u", USER) == USER and options.get("-N", job_name) == job_name:
            print(name)


def qdel(words):
    options, names = parse(words, "W:")
    connect(message=f"Couldn't connect to cluster: {SERVER}")
    return for_each(names, lambda name: ask("delete", name, options.get("-W") == "force"))


def qrls(words):
    connect()
    return for_each(parse(words, "h:")[1], lambda name: ask("release", name))


def qalter(words):
    options, names = parse(words, "l:")
    connect()
    walltime = options["-l"].removeprefix("walltime=")
    return for_each(names, lambda name: ask("set_walltime", name, walltime))


def pbs_release_nodes(words):
    options, hosts = parse(words, "j:")
    connect()
    ask("release_nodes", options["-j"], hosts)


def qmgr(words):
    setting, _, value = parse(words, "c:")[0]["-c"].partition("=")
    if setting != "set server job_history_enable":
        raise Refusal(2, "the stand-in only sets job_history_enable")
    connect()
    ask("configure", {"history": value == "true"})


def qterm(words):
    ask("configure", {"answering": False})


def pbs_server(words):
    ask("configure", {"answering": True})


def pbsdsh(words):
    try:
        options, argv = parse(words, "n:")
    except getopt.GetoptError as error:
        raise Refusal(1, f"invalid option -- '{error.opt}'") from None
    if not (job := os.environ.get("PBS_JOBID")):
        raise Refusal(1, "not executing under PBS")
    tasks = ask("plan_tasks", job, int(options["-n"]) if "-n" in options else None)
    running = {}

    def forward(number, frame):
        for _, index, task in running.values():
            print(f"pbsdsh: killing task 0x{task} signal {number}", flush=True)
            ask("signal_task", job, index, task, number)
        sys.exit(1)

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    for count, (index, task) in enumerate(tasks):
        running[send("run_task", job, index, task, argv)] = count, index, task
    while running:
        for connection in select.select(running, [], [])[0]:
            count, _, _ = running.pop(connection)
            if status := receive(connection):
                print(f"pbsdsh: task 0x{count:08X} exit status {status}", flush=True)


def main(command, words):
    try:
        sys.exit(globals()[command](words))
    except getopt.GetoptError as error:
        code, message = 2, f"invalid option -- '{error.opt}'"
    except Refusal as refusal:
        code, message = refusal.args
    complain(message)
    sys.exit(code)
