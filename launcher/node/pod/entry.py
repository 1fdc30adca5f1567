"""The agent as the first process of a KubeRay pod, where the nodes share no files."""

from __future__ import annotations

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..host.context import NodeContext
from ..host.periodic import every
from ..protocol import inputs, pod_results
from ..protocol.constants import FIRST_ENVIRONMENT, KEEP_PYTHONPATH
from ..protocol.errors import NodeError
from ..protocol.files import load
from ..protocol.folders import ClusterFolder
from ..protocol.pod_layout import (
    CLUSTER,
    HOME,
    INPUTS,
    PORTS,
    WORKDIR,
    WORKDIR_TAKEN,
    kube_settings,
)
from ..protocol.pod_state import latest_attempt
from ..protocol.schema import Plan
from ..protocol.trees import SENT_SUFFIX, SENT_TREE
from ..ray.ray_node import agent_command
from .api import call_or_exit
from .common import FileTail
from .environments import Image
from .head import PodHead
from .record import PodRecord
from .result_files import CLOCK_TICK, places_of
from .worker import PodWorker


def main(role: str) -> None:
    """Runs the agent for the role "head" or "worker", and again for each further attempt.

    After an update, the program's argument is the ID of the environment that it runs in.
    """
    image = Image()
    updated_to = sys.argv[1] if sys.argv[1:] else ""
    terminated = threading.Event()
    container_log = os.dup(1)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    restarted = CLUSTER.exists()
    is_head = role == "head"
    context = PodContext(0 if is_head else 1, _next_attempt() if is_head else 1, updated_to)
    mode = os.O_APPEND if is_head else os.O_APPEND | os.O_TRUNC
    node_log = os.open(context.folder / "log", os.O_WRONLY | os.O_CREAT | mode)
    os.dup2(node_log, 1)
    os.dup2(node_log, 2)
    files = (context.folder / "log", context.attempt.stdout, context.attempt.stderr)
    tails = [FileTail(file) for file in files]

    def copy_to_container_log() -> None:
        for tail in tails:
            os.write(container_log, tail.read_new())

    every(1, copy_to_container_log)
    agent = PodHead(context, restarted) if is_head else PodWorker(context)
    agent.main()
    if agent.signalled:
        terminated.set()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # KubeRay would start a pod that exits again, so it stays until it is removed.
    while not (
        agent.next_environment or terminated.wait(0.2 if is_head else 2) or agent.runs_again
    ):
        pass
    copy_to_container_log()
    if not terminated.is_set():
        os.dup2(container_log, 1)
        os.dup2(container_log, 2)
        environment = agent.next_environment or updated_to
        arguments = agent_command(f"{role}-pod", environment)[1:]
        image.exec_python(environment or FIRST_ENVIRONMENT, arguments)


def _suit_any_user() -> None:
    """OpenShift runs an image as a user that it knows nothing of, with no home and no name."""
    if not os.access(os.path.expanduser("~"), os.W_OK):
        os.environ["HOME"] = "/tmp"
    os.environ.setdefault("USER", "ray")


def _next_attempt() -> int:
    """Returns the number of the attempt to run, from the restarts in the cluster's record."""
    plan: Plan = load(INPUTS / "inputs/plan.json")
    if not plan["max_restarts"]:
        return 1
    record = PodRecord(ClusterFolder(CLUSTER).attempt(1), plan)
    return latest_attempt(call_or_exit(record.saved)).number


class PodContext(NodeContext):
    """The context of a pod. No node script runs there, so it creates the folders itself."""

    shares_files = False

    def __init__(self, rank: int, number: int, updated_to: str = "") -> None:
        attempt = CLUSTER / "attempts" / str(number)
        temp = Path("/tmp/launcher")
        shutil.rmtree(temp, ignore_errors=True)  # from an earlier Ray in this pod
        for folder in (attempt / "nodes" / str(rank), temp):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("plan.json", "secrets.json"):
            shutil.copyfile(INPUTS / "inputs" / name, CLUSTER / name)
        given = {
            "job": attempt,
            "rank": rank,
            "name": socket.gethostname(),
            "shell": os.getpid(),
            "staged-at": sys.prefix,
            "staged-kb": 0,
            "store": "/dev/shm",
            "short": temp,
            "temp": temp,
            "spill": temp / "spill",
            "environment": updated_to or FIRST_ENVIRONMENT,
            "restarted": updated_to,
            "updates": HOME / "updates",
        }
        super().__init__([f"--{option}={value}" for option, value in given.items()])
        self.has_job_memory_limit = False  # Ray's own monitor sees a container's limit
        self.ports = PORTS
        self.address = os.environ["LAUNCHER_POD_IP"]
        self.spill_dir = temp / "spill"  # for an older Ray too: every pod has this path
        settings = kube_settings(self.plan)
        if settings["open_dashboard"]:
            self.dashboard_host = "0.0.0.0"
        self.sees_input_root = self.is_head or bool(settings["shared"])
        persistent_dir = settings["lasting"]
        if persistent_dir:
            self.output = Path(persistent_dir, "output")
        self.ray_logs = Path(persistent_dir, "ray", self.name) if settings["shared"] else None
        (self.folder / "name").write_text(self.name)

    def group_of_worker(self) -> str:
        return os.environ["LAUNCHER_GROUP"]

    def prepare(self) -> None:
        """Creates the output and data folders, and unpacks the working folder's snapshot once."""
        if not importlib.util.find_spec("ray"):
            hint = "--base in place of --image, for a project that lists ray[default]"
            raise NodeError(f"the image has no Ray in its {sys.executable}\ntry: {hint}")
        _suit_any_user()
        os.environ[KEEP_PYTHONPATH] = "1"  # a pod inherits nothing from the caller
        self._create_output_folder()
        Path(self.plan["local_inputs"], inputs.FOLDER).mkdir(parents=True, exist_ok=True)
        if "LAUNCHER_DATA_DIR" in self.plan["variables"]:
            Path(self.plan["variables"]["LAUNCHER_DATA_DIR"]).mkdir(parents=True, exist_ok=True)
        if WORKDIR_TAKEN.exists():
            return
        if self.plan["snapshot"]:
            _unpack_workdir()
        WORKDIR_TAKEN.touch()
        if self.is_head:
            self._restore_results()

    def _create_output_folder(self) -> None:
        try:
            self.output.mkdir(parents=True, exist_ok=True)
        except PermissionError:
            hint = "a --pod-patch with a securityContext.fsGroup that may write to the volume"
            raise NodeError(f"this pod may not create {self.output}\ntry: {hint}") from None

    def _restore_results(self) -> None:
        """Gives a head that replaces a lost one the files that it had, such as checkpoints."""
        time.sleep(CLOCK_TICK)  # so that they are newer than WORKDIR_TAKEN
        for place, folder in places_of(self).items():
            copy = self.output.parent / pod_results.GATHERED / pod_results.HEAD / place
            if place in (pod_results.WORKDIR, pod_results.RAY_RESULTS) and copy.is_dir():
                shutil.copytree(copy, folder, dirs_exist_ok=True)


def _unpack_workdir() -> None:
    WORKDIR.mkdir(exist_ok=True)
    archive = b"".join(part.read_bytes() for part in sorted(INPUTS.glob("inputs/workdir.*")))
    tar = ["tar", "-xz", "--no-same-owner", "--warning=no-timestamp", "-C", str(WORKDIR)]
    if subprocess.run(tar, input=archive).returncode:
        raise NodeError("the working folder could not be unpacked")
    with suppress(FileNotFoundError):  # a cluster that has a command takes no updates
        (WORKDIR / SENT_TREE).rename(f"{WORKDIR}{SENT_SUFFIX}")
