"""What one node knows: the plan, its own folders, and its share of the allocation."""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .attempt import Attempt, load
from .constants import (
    HEAD_OVERHEAD,
    NO_USAGE_REPORT,
    WORKER_OVERHEAD,
    limits_needed,
    release_of,
    split_memory,
)
from .schema import Plan, RayShare, Secrets, WorkerJob


class NodeError(Exception):
    """This node cannot go on. The text is for the user."""


class NodeLostError(NodeError):
    """A node that was working has been lost. A restart of the cluster may help."""


class Ports(NamedTuple):
    """The ports of a node's servers. With 0, the kernel picks one."""

    agent: int = 0
    gcs: int = 0
    dashboard: int = 0
    health: int = 0
    metrics: int = 0


def log(text: str) -> None:
    """Writes a line to the node's log."""
    with suppress(OSError):  # a full disk must not end the node
        os.write(1, f"{time.strftime('%H:%M:%S')} {text}\n".encode(errors="replace"))


def drop_foreign_packages(env: dict[str, str]) -> str:
    """Removes package folders from PYTHONPATH. Returns the first of them, or "" if there is none.

    `module load` adds such folders, and they would shadow the locked packages.
    """
    folders = env.get("PYTHONPATH", "").split(":")
    foreign = [f for f in folders if f.rstrip("/").endswith(("site-packages", "dist-packages"))]
    if foreign:
        env["PYTHONPATH"] = ":".join(folder for folder in folders if folder not in foreign)
    return next(iter(foreign), "")


def hide_launchers_venv(env: dict[str, str], links: Path) -> None:
    """Takes launcher's virtual environment off PATH, since its tools belong to another Python.

    The folder `links` takes its place, with a symbolic link to `launcher` alone.
    """
    folders = env.get("PATH", "").split(":")
    for position, folder in enumerate(folders):
        program = os.path.join(folder, "launcher")
        is_venv = os.path.isabs(folder) and os.path.exists(os.path.join(folder, "../pyvenv.cfg"))
        if is_venv and os.path.isfile(program):
            links.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (links / "launcher").symlink_to(program)
            folders[position] = str(links)
            env["PATH"] = ":".join(folders)


def ray_version() -> str:
    """Returns the installed Ray's version without importing it, or "" if it is not found."""
    found = (path.stem for folder in sys.path for path in Path(folder).glob("ray-*.dist-info"))
    return next(found, "").partition("-")[2]


def ray_release() -> list[int]:
    return release_of(ray_version())


class NodeContext:
    """One node's settings, from the arguments that scripts/node.sh passes and from the plan."""

    def __init__(self, argv: list[str]) -> None:
        parser = argparse.ArgumentParser()
        options = "attempt rank name shell staged-at staged-kb short temp spill store"
        for option in options.split():
            parser.add_argument(f"--{option}", required=True)
        given = parser.parse_args(argv)
        self.attempt = Attempt(Path(given.attempt))
        self.rank = int(given.rank)
        self.name: str = given.name
        self.script_pid = int(given.shell)
        self.staged_at: str = given.staged_at
        self.staged_bytes = int(given.staged_kb) * 1024
        self.socket_dir = Path(given.short)  # its path is short enough for Unix sockets
        self.temp_dir = Path(given.temp)
        self.spill_dir = Path(given.spill)
        self.store_dir = Path(given.store)
        self.folder = self.attempt.node(self.rank)
        self.plan: Plan = load(self.attempt.plan)
        self.resources = self.plan["resources"]
        self.secrets: Secrets = load(self.attempt.secrets)
        self.python = ".".join(map(str, sys.version_info[:3]))
        # A job that `scale` added has a folder of its own, and finds its head in the attempt's.
        self.worker_job: WorkerJob | None = load(self.attempt.addition)
        if self.worker_job:
            self.head_attempt = self.attempt.numbered(self.worker_job["attempt"])
            self.id = f"{self.attempt.folder.name}.{self.rank}"
        else:
            self.head_attempt = self.attempt
            self.id = str(self.rank)
        self.is_head = not self.rank and not self.worker_job
        self.may_restart = int(self.head_attempt.folder.name) <= self.plan["max_restarts"]
        self.one_host = self.plan["one_host"]
        self.ports = Ports()
        self.dashboard_host = "127.0.0.1"
        self.address = ""  # if empty, the nodes find out which address works
        self.ray_logs: Path | None = self.folder / "ray"
        if ray_release() < [2, 55]:
            # Older workers always spill to the head's path, so it must be on shared storage.
            self.spill_dir = self.folder / "spill"

    def prepare(self) -> None:
        """Does any setup that no node script has done. By default there is none."""

    def ray_share(self) -> RayShare:
        """Returns what Ray may hand out on this node."""
        cpus = self.resources["cpus"]
        if self.is_head and self.plan["command"] and cpus > 1:
            cpus -= 1
        room = shutil.disk_usage(self.store_dir).free
        store, heap = split_memory(
            self.resources["memory"],
            self.staged_bytes,
            HEAD_OVERHEAD if self.is_head else WORKER_OVERHEAD,
            room // self.resources["nodes"] if self.one_host else room,
        )
        return {"cpus": cpus, "gpus": self.resources["gpus"], "heap": heap, "object_store": store}

    def environment(self) -> dict[str, str]:
        """Returns the environment variables for Ray, its tasks and the command."""
        env = {**self.plan["variables"], **self._inherited(), **self.secrets["environment"]}
        for stray in (
            "RAY_ADDRESS",
            "RAY_API_SERVER_ADDRESS",
            "RAY_AUTH_TOKEN",
            "RAY_REDIS_ADDRESS",
        ):
            env.pop(stray, None)
        (self.temp_dir / "tmp").mkdir(exist_ok=True)
        env.update(
            LAUNCHER_CLUSTER=self.plan["name"],
            LAUNCHER_NODE_NAME=self.name,
            LAUNCHER_OUTPUT_DIR=str(self.attempt.output),
            TMPDIR=self.secrets["environment"].get("TMPDIR", str(self.temp_dir / "tmp")),
            RAY_TMPDIR=str(self.socket_dir),
            DASHBOARD_METRIC_PORT="0",
            AUTOSCALER_METRIC_PORT="0",
            **NO_USAGE_REPORT,
            **self._authentication(),
        )
        env.setdefault("PYTHONUNBUFFERED", "1")
        if sys.version_info < (3, 10):
            # There, subprocess uses fork(), and gRPC's fork handlers sometimes crash Ray's agent.
            env.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        # Ray sizes these pools by the host's cores, of which the job may have few.
        for pool in (
            "num_server_call_thread",
            "gcs_server_rpc_server_thread_num",
            "gcs_server_rpc_client_thread_num",
        ):
            env.setdefault(f"RAY_{pool}", str(max(1, self.resources["cpus"] // 4)))
        # A raylet often calls its own store a moment too soon, and would then sleep for a second.
        env.setdefault("RAY_raylet_client_connect_timeout_milliseconds", "100")
        env.setdefault("RAY_raylet_client_num_connect_attempts", "100")
        if self.plan["timeline"]:
            env.update(RAY_PROFILING="1", RAY_task_events_report_interval_ms="100")
        if self.one_host:
            # Despite the name, this is what keeps Ray on the loopback address on Linux too.
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        if self.one_host and self.plan["devices_variable"]:
            slot = self.rank + (self.worker_job["first"] if self.worker_job else 0)
            first = slot * self.resources["gpus"]
            devices = self.resources["devices"][first : first + self.resources["gpus"]]
            env[self.plan["devices_variable"]] = ",".join(devices)
        return env

    def notice(self, text: str) -> None:
        """Saves a remark that clients show to the user."""
        with suppress(OSError), (self.folder / "notices").open("a") as file:
            print(text, file=file)

    def _inherited(self) -> dict[str, str]:
        env = dict(os.environ)
        hide_launchers_venv(env, self.temp_dir / "bin")
        if "PYTHONPATH" not in self.secrets["environment"]:
            foreign = drop_foreign_packages(env)
            if foreign:
                self.notice(f"left {foreign} out of PYTHONPATH; --setenv PYTHONPATH keeps it")
        return env

    def _authentication(self) -> dict[str, str]:
        if not self.plan["auth"]:
            return {"RAY_AUTH_MODE": "disabled"}
        # Every Ray process reads it, so a local copy spares the shared file system.
        path = self.socket_dir / "token"
        path.touch(0o600)
        path.write_text(self.secrets["token"])
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(path)}

    def raise_limits(self) -> None:
        """Raises the soft limits to the hard ones. Raises NodeError if those are too low."""
        needs = limits_needed(self.resources["cpus"])
        for limit, flag, what in (
            (resource.RLIMIT_NOFILE, "-n", "open files"),
            (resource.RLIMIT_NPROC, "-u", "processes and threads"),
        ):
            hard = resource.getrlimit(limit)[1]
            needed = needs[flag]
            resource.setrlimit(limit, (hard, hard))
            if hard != resource.RLIM_INFINITY and hard < needed:
                raise NodeError(
                    f"`ulimit {flag}` allows {hard} {what}, and Ray needs about {needed} here\n"
                    "try: fewer --cpus, or ask the site to raise the hard limit"
                )
