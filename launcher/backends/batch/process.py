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

from launcher.state.folder_store import Allocation, FolderStore


def start(record: FolderStore, env: Mapping[str, str], job: str = "") -> Allocation:
    with record.attempt.job_log.open("ab") as log:
        process = subprocess.Popen(
            ["bash", record.script],
            env=env,
            cwd=record.folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    allocation = Allocation(job, socket.gethostname(), process.pid, _birth(process.pid))
    threading.Thread(target=process.wait, daemon=True).start()
    return allocation


def is_here(allocation: Allocation) -> bool:
    return allocation.host == socket.gethostname()


def is_alive(allocation: Allocation) -> bool:
    return bool(allocation.birth) and _birth(allocation.pid) == allocation.birth


def terminate(allocation: Allocation | None) -> None:
    if allocation and is_here(allocation) and is_alive(allocation):
        with suppress(ProcessLookupError):
            os.killpg(allocation.pid, signal.SIGTERM)


def _birth(pid: int) -> str:
    """When a living process began; empty for one that has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "" if fields[0] == b"Z" else f"{boot}+{int(fields[19])}"
