"""Every node is a set of processes on this machine."""

from __future__ import annotations

import os
import platform
import shlex
from contextlib import suppress
from pathlib import Path

from launcher.backends.base import JobState, job_script, refuse_options
from launcher.backends.batch import process
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.sites import Site
from launcher.state.folder_store import Allocation, FolderStore
from launcher.util.progress import log
from launcher.util.units import MIB, counted, show_size

QUEUED = False


def size(request: Request, dry_run: bool) -> Resources:
    if platform.system() != "Linux":
        raise RequestError(f"a local cluster needs Linux, and this is {platform.system()}")
    refuse_options(request, "on this machine", "account", "partition")
    options = request.options
    nodes, gpus = options.nodes or 1, options.gpus or 0
    cores, limit, devices = len(os.sched_getaffinity(0)), _memory_limit(), _gpus()
    # A fifth is left for whatever else the machine is doing.
    cpus, memory = max(1, cores // nodes), limit * 4 // 5 // nodes // MIB * MIB
    cpus = options.cpus or min(cpus, request.size.cpus or cpus)
    memory = options.memory_bytes or min(memory, request.size.memory_bytes or memory)
    if nodes * memory > limit:
        raise RequestError(
            f"this machine has {show_size(limit)} of memory, not {show_size(nodes * memory)}",
            hint=f"--memory {limit // nodes // MIB}M or less",
        )
    if nodes * gpus > len(devices):
        raise RequestError(
            f"this machine has {counted(len(devices), 'NVIDIA GPU')}, not {nodes * gpus}",
            hint=f"--gpus {len(devices) // nodes}, or a --site that has more",
        )
    if nodes * cpus > cores:
        log.warning("%d CPUs will share this machine's %s", nodes * cpus, counted(cores, "core"))
    return Resources(
        nodes=nodes, cpus=cpus, gpus=gpus, memory=memory, time=options.seconds, devices=devices
    )


def render(plan: Plan, site: Site, record: FolderStore) -> str:
    words = [record.runtime / "local-nodes.sh", record.attempt.folder, plan.resources.nodes]
    logging = f"exec >>{shlex.quote(str(record.attempt.job_log))} 2>&1"
    return job_script(site, record, [logging], ["bash", *map(str, words), str(record.first_slot)])


def submit(record: FolderStore) -> Allocation:
    return process.start(record, os.environ)


def ask(record: FolderStore) -> JobState:
    allocation = record.allocation()
    if record.read_state().finished or not allocation:
        return JobState("ended")
    if record.host.ssh or not process.is_here(allocation):
        raise SchedulerError(f"{record.plan.name} is a local cluster of {allocation.host}")
    return JobState("running" if process.is_alive(allocation) else "ended")


def cancel(record: FolderStore, force: bool = False) -> None:
    process.terminate(record.allocation())


def _memory_limit() -> int:
    """The machine's memory, or less if a container or a login node's rules say so."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        group = Path(line.split(":", 2)[2])
        for level in (group, *group.parents):
            for file in (f"{level}/memory.max", f"/memory{level}/memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup{file}").read_text()))
    return min(limits)


def _gpus() -> tuple[str, ...]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
    return tuple(name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles"))
