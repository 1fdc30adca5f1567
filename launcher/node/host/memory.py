"""Ends a task that is about to take its node over the job's memory limit, so the cluster lives.

Ray's own monitor cannot do this: it reads only the root cgroup, which is the whole host's.
"""

from __future__ import annotations

import math
import mmap
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from ..protocol.constants import MIB
from ..protocol.errors import NodeError
from ..protocol.log import log
from .cgroups import Cgroup, own_cgroups
from .children import descendants
from .context import NodeContext

# The guard looks again before a task that allocates at this rate could reach the limit.
_BYTES_PER_SECOND = 4096 * MIB
_RAY_DEFAULT_THRESHOLD = 0.95
# Ending a task helps if it holds this share of the limit, or if all the tasks hold the second.
_LARGE_TASK = 0.05
_LARGE_TOGETHER = 0.5
_RAMDISK = "/dev/shm"
_MOST_NAMED = 5


def start_memory_guard(context: NodeContext, env: Mapping[str, str]) -> None:
    """Starts the guard if something enforces a limit. It obeys the settings of Ray's monitor."""
    if not context.has_job_memory_limit or env.get("RAY_memory_monitor_refresh_ms") == "0":
        return
    try:
        threshold = float(env.get("RAY_memory_usage_threshold") or _RAY_DEFAULT_THRESHOLD)
    except ValueError:
        raise NodeError("RAY_memory_usage_threshold must be a fraction, such as 0.9") from None
    cgroups = []
    if context.polled_memory in ("", "cgroup"):
        with suppress(OSError):
            cgroups = own_cgroups(context.script_pid)
        if not cgroups:
            log("no cgroup can be read here, so no task is ended for its memory")
            return
    tightest = min(cgroups, key=lambda each: each.limit, default=None)
    if tightest and tightest.limit < math.inf:
        guard = MemoryGuard(context, int(tightest.limit), threshold, tightest)
    elif context.polled_memory:
        own = cgroups[-1] if cgroups else None
        guard = MemoryGuard(context, context.resources["memory"], threshold, own)
    else:
        return
    threading.Thread(target=guard.watch, daemon=True).start()


def require_room_in_temp(context: NodeContext, size: int, what: str, other_way: str) -> None:
    """Raises NodeError if files of this size would cost a task its life, on a node with no disk."""
    for cgroup in own_cgroups(context.script_pid) if context.is_temp_in_ram else ():
        room = cgroup.limit * _RAY_DEFAULT_THRESHOLD - cgroup.used()
        if size > max(room, 0):
            raise NodeError(
                f"{what} need {size // MIB}M of memory, and {int(room) // MIB}M is free\n"
                f"try: free some; or {other_way}"
            )


class MemoryGuard:
    """Counts memory as the scheduler does: by `cgroup`, or else by adding up the processes."""

    def __init__(
        self, context: NodeContext, limit: int, threshold: float, cgroup: Cgroup | None
    ) -> None:
        self._context = context
        self._cgroup = cgroup
        self._limit = limit
        self._threshold = threshold * limit
        self._mark = context.node.memory_full
        self._is_full = False
        self._pids: list[int] = []
        self._listed_at = float("-inf")

    def watch(self) -> None:
        while True:
            room = 0.0
            with suppress(OSError):
                room = self._threshold - self._used()
                self._note_whether_full(room < 0)
                if room < 0:
                    self._end_largest_task()
            time.sleep(min(max(room / _BYTES_PER_SECOND, 0.03), 2))

    def _used(self) -> int:
        if self._cgroup:
            is_enforced = self._cgroup.limit < math.inf
            return self._cgroup.used() if is_enforced else self._cgroup.polled_by_slurm()
        counts_shared = self._context.polled_memory == "resident"
        return sum(memory_of(pid, counts_shared) for pid in self._processes())

    def _processes(self) -> list[int]:
        # Listing them costs far more than measuring them.
        if time.monotonic() > self._listed_at + 1:
            self._pids = descendants(self._context.script_pid)
            self._listed_at = time.monotonic()
        return self._pids

    def _note_whether_full(self, is_full: bool) -> None:
        """Leaves a mark by which a client can name this node, should the scheduler end the job."""
        if is_full == self._is_full:
            return
        self._is_full = is_full
        with suppress(OSError):
            if not is_full:
                self._mark.unlink()
                return
            self._mark.touch()
        log(f"this node is about to run out of its {self._limit // MIB}M of memory; it holds")
        for pid in sorted(self._processes(), key=memory_of, reverse=True)[:_MOST_NAMED]:
            log(f"  {memory_of(pid) // MIB}M in {_title_of(pid)} (pid {pid})")
        if self._cgroup:
            names = ", ".join(_own_entries_of(_RAMDISK)[:_MOST_NAMED])
            size = self._cgroup.in_ramdisks() // MIB
            log(f"  {size}M in the object store and in files in RAM, such as {names}")

    def _end_largest_task(self) -> None:
        # Ray raises this score for its workers, and their children inherit it.
        own_score = _oom_score_of(os.getpid())
        tasks = [pid for pid in self._processes() if _oom_score_of(pid) > own_score]
        held = {pid: memory_of(pid) for pid in tasks}
        pid = max(held, key=held.__getitem__, default=0)
        is_large = pid and held[pid] >= _LARGE_TASK * self._limit
        if not is_large and sum(held.values()) < _LARGE_TOGETHER * self._limit:
            return  # the command itself is too large, or files in RAM are
        message = (
            f"launcher ended {_title_of(pid)}, which held {memory_of(pid) // MIB}M, because"
            f" {self._context.name} was about to run out of its {self._limit // MIB}M of memory"
        )
        log(message)
        # Ray passes on to the driver what a worker writes there.
        with suppress(OSError), open(f"/proc/{pid}/fd/2", "a", opener=_open_at_once) as stderr:
            print(message, file=stderr)
        os.kill(pid, signal.SIGKILL)
        self._await_release(pid)

    def _await_release(self, pid: int) -> None:
        """Waits until a killed process has given its memory back, so that no second one dies."""
        deadline = time.monotonic() + 10
        while os.path.exists(f"/proc/{pid}/fd/2") or memory_of(pid):
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)


def _own_entries_of(folder: str) -> list[str]:
    """Returns the paths of this user's files and folders, with the last changed first."""
    facts = {entry.path: entry.stat(follow_symlinks=False) for entry in os.scandir(folder)}
    own = [path for path in facts if facts[path].st_uid == os.getuid()]
    return sorted(own, key=lambda path: facts[path].st_mtime, reverse=True)


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def memory_of(pid: int, counts_shared: bool = False) -> int:
    """Mapped files and the object store, which many processes share, count only on request."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, shared = map(int, file.read(256).split()[:3])
        return (resident if counts_shared else resident - shared) * mmap.PAGESIZE
    return 0


def _oom_score_of(pid: int) -> int:
    return int(_read(pid, "oom_score_adj") or -1000)


def _title_of(pid: int) -> str:
    """Returns the process's name without its arguments, which may hold a secret."""
    return os.path.basename(_read(pid, "cmdline").partition("\0")[0].strip())[:80]


def _read(pid: int, name: str) -> str:
    """Returns a file of /proc/PID, or "" if the process has ended."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
