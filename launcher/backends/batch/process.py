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

from launcher.state.folder_store import FolderStore
from launcher.state.model import Allocation


def start(store: FolderStore, env: Mapping[str, str], job: str = "") -> Allocation:
    with store.attempt.job_log.open("ab") as log:
        process = subprocess.Popen(
            ["bash", store.script],
            env=env,
            cwd=store.folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    allocation = Allocation(job, socket.gethostname(), process.pid, _start_time(process.pid))
    threading.Thread(target=process.wait, daemon=True).start()
    return allocation


def is_running(store: FolderStore) -> bool | None:
    """Whether the job script still runs. It is None if that is on another host."""
    allocation = store.allocation()
    if store.read_state().finished or not allocation:
        return False
    if store.ssh or not _is_here(allocation):
        return None
    return _is_alive(allocation)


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
