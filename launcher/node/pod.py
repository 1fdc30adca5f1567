"""The agent as the first process of a KubeRay pod, where the nodes share no files."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from .attempt import Attempt, load
from .context import Failure, NodeContext
from .pod_common import FileTail, every
from .pod_head import PodHead
from .pod_layout import CLUSTER, INPUTS, PORTS, WORKDIR
from .pod_record import PodRecord, retry_api
from .pod_worker import PodWorker
from .ray_node import own_program


def live(role: str) -> None:
    terminated, terminal = threading.Event(), os.dup(1)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    restarted, is_head = CLUSTER.exists(), role == "head"
    context = PodSetting(int(not is_head), _next_attempt() if is_head else 1)
    keeping = os.O_APPEND if is_head else os.O_APPEND | os.O_TRUNC
    log = os.open(context.folder / "log", os.O_WRONLY | os.O_CREAT | keeping)
    os.dup2(log, 1)
    os.dup2(log, 2)
    shown = [
        FileTail(f)
        for f in (context.folder / "log", context.attempt.stdout, context.attempt.stderr)
    ]
    every(1, lambda: [os.write(terminal, file.more()) for file in shown])
    agent = PodHead(context, restarted) if is_head else PodWorker(context)
    agent.live()
    if agent.signalled:
        terminated.set()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # KubeRay would start a pod that exits again, so it stays until it is removed.
    while not terminated.wait(0.2 if is_head else 2) and not agent.goes_again:
        pass
    for file in shown:
        os.write(terminal, file.more())
    if not terminated.is_set():
        os.dup2(terminal, 1)
        os.dup2(terminal, 2)
        os.execv(sys.executable, own_program(f"{role}-pod"))


def _next_attempt() -> int:
    plan, number = load(INPUTS / "inputs/plan.json"), 1
    if plan["max_restarts"]:
        with suppress(Failure):  # the head will meet it again, and report it
            saved = retry_api(PodRecord(Attempt(CLUSTER / "attempts/1"), plan).saved)
            number += sum(key.endswith(".again") for key in saved)
    return number


class PodSetting(NodeContext):
    def __init__(self, rank: int, number: int) -> None:
        attempt, temp = CLUSTER / "attempts" / str(number), Path("/tmp/launcher")
        shutil.rmtree(temp, ignore_errors=True)  # from an earlier Ray in this pod
        for folder in (attempt / "nodes" / str(rank), temp):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("plan.json", "secrets.json"):
            shutil.copyfile(INPUTS / "inputs" / name, CLUSTER / name)
        given = {
            "attempt": attempt,
            "rank": rank,
            "name": socket.gethostname(),
            "shell": os.getpid(),
        }
        given.update({"staged-at": sys.prefix, "staged-kb": 0, "store": "/dev/shm"})
        given.update(short=temp, temp=temp, spill=temp / "spill")
        super().__init__([f"--{option}={value}" for option, value in given.items()])
        self.ports, self.address, self.spill = PORTS, os.environ["LAUNCHER_POD_IP"], temp / "spill"
        if self.plan["kube"]["open_dashboard"]:
            self.dashboard_host = "0.0.0.0"
        if not rank:
            self.resources = {**self.resources, **(self.resources["head"] or {})}
        lasting = self.plan["kube"]["lasting"]
        self.attempt.output = Path(lasting, "output") if lasting else self.attempt.output
        self.ray_logs = Path(lasting, "ray", self.name) if lasting else None
        (self.folder / "name").write_text(self.name)

    def prepare(self) -> None:
        self.attempt.output.mkdir(parents=True, exist_ok=True)
        if "LAUNCHER_DATA_DIR" in self.plan["variables"]:
            Path(self.plan["variables"]["LAUNCHER_DATA_DIR"]).mkdir(parents=True, exist_ok=True)
        if self.plan["snapshot"] and not Path(f"{WORKDIR}.taken").exists():
            WORKDIR.mkdir(exist_ok=True)
            archive = b"".join(
                part.read_bytes() for part in sorted(INPUTS.glob("inputs/workdir.*"))
            )
            tar = ["tar", "-xz", "--no-same-owner", "--warning=no-timestamp", "-C", str(WORKDIR)]
            if subprocess.run(tar, input=archive).returncode:
                raise Failure("the working folder could not be unpacked")
            Path(f"{WORKDIR}.taken").touch()
