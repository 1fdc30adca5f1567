"""The agent as the first process of a KubeRay pod, where the nodes share no files."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from .pod_common import Growth, every
from .pod_head import PodHead
from .pod_layout import CLUSTER, INPUTS, PORTS, WORKDIR
from .pod_worker import PodWorker
from .setting import Failure, Setting, say


def live(role: str) -> None:
    terminated, terminal = threading.Event(), os.dup(1)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    restarted = CLUSTER.exists()
    setting = PodSetting(int(role != "head"))
    log = os.open(setting.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    shown = [
        Growth(f) for f in (setting.folder / "log", setting.attempt.stdout, setting.attempt.stderr)
    ]
    every(1, lambda: [os.write(terminal, file.more()) for file in shown])
    if restarted and setting.rank:
        say("this container was restarted, and the head has given it up")
    else:
        agent = PodWorker(setting) if setting.rank else PodHead(setting, restarted)
        agent.live()
        if agent.signalled:
            terminated.set()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # KubeRay would start a pod that exits again, so it stays until it is removed.
    while not terminated.wait(0.2):
        pass
    for file in shown:
        os.write(terminal, file.more())


class PodSetting(Setting):
    def __init__(self, rank: int) -> None:
        attempt, temp = CLUSTER / "attempts/1", Path("/tmp/launcher")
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
        if self.plan["snapshot"]:
            WORKDIR.mkdir(exist_ok=True)
            archive = b"".join(
                part.read_bytes() for part in sorted(INPUTS.glob("inputs/workdir.*"))
            )
            tar = ["tar", "-xz", "--no-same-owner", "--warning=no-timestamp", "-C", str(WORKDIR)]
            if subprocess.run(tar, input=archive).returncode:
                raise Failure("the working folder could not be unpacked")
            Path(f"{WORKDIR}.taken").touch()
