"""A job script run as a process of this machine, which outlives the terminal that started it."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.backends.base import Job, JobState
from launcher.backends.batch.scheduler import BatchJob
from launcher.state.folder_store import FolderStore
from launcher.state.model import Allocation


def start(job: BatchJob, env: Mapping[str, str], set_up: str = "") -> Allocation:
    """`set_up` is shell code that runs first, in the same process."""
    with job.log.open("ab") as log:
        process = subprocess.Popen(
            ["bash", "-c", f'{set_up}\nexec bash "$0"', job.script],
            env=env,
            cwd=job.runtime.parent,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    within = job.plan.resources.within
    allocation = Allocation(within, socket.gethostname(), process.pid, _start_time(process.pid))
    threading.Thread(target=process.wait, daemon=True).start()
    return allocation


def poll(job: Job[FolderStore]) -> JobState | None:
    """Whether the job script still runs. It is None if that is on another host."""
    allocation = job.store.allocation(job.folder)
    if job.record.finished:
        return JobState("ended")
    if not allocation:  # the head has started it, or a client that has yet to save the process
        return JobState("running" if job.record.started else "unsubmitted")
    if job.store.ssh or not _is_here(allocation):
        return None
    return JobState("running" if _is_alive(allocation) else "ended")


def terminate(allocation: Allocation | None) -> None:
    if allocation and _is_here(allocation) and _is_alive(allocation):
        with suppress(ProcessLookupError):
            os.killpg(allocation.pid, signal.SIGTERM)


def _is_here(allocation: Allocation) -> bool:
    return allocation.host == socket.gethostname()


def _is_alive(allocation: Allocation) -> bool:
    return bool(allocation.birth) and _start_time(allocation.pid) == allocation.birth


def _start_time(pid: int) -> str:
    """When a live process began. It is empty for one that has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "" if fields[0] == b"Z" else f"{boot}+{int(fields[19])}"
