"""Ends a task that is about to take its node over the job's memory limit, so the cluster lives.

Ray's own monitor cannot do this: it reads only the root cgroup, which is the whole host's.
"""

from __future__ import annotations

import mmap
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple

from ..protocol.constants import MIB
from ..protocol.errors import NodeError
from ..protocol.log import log
from .children import descendants
from .context import NodeContext

# The guard looks again before a task that allocates at this rate could reach the limit.
_BYTES_PER_SECOND = 4096 * MIB
_RAY_DEFAULT_THRESHOLD = 0.95
# For cgroup v2 and v1: the limit's file, the usage's file, and the prefix of memory.stat's totals.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Cgroup(NamedTuple):
    """A cgroup that has a memory limit."""

    limit: int
    usage_file: Path
    prefix: str

    def used(self) -> int:
        """Returns the bytes in use, without the file cache that the kernel can drop."""
        words = self.usage_file.with_name("memory.stat").read_text().split()
        counts = dict(zip(words[::2], map(int, words[1::2])))
        cache = counts[f"{self.prefix}active_file"] + counts[f"{self.prefix}inactive_file"]
        return int(self.usage_file.read_text()) - cache


def limiting_cgroup(membership: str, root: Path, host_memory: int) -> Cgroup | None:
    """Returns the cgroup with the lowest limit above a process, from its /proc/PID/cgroup."""
    found = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for level in reversed([Path(path), *Path(path).parents]):
            folder = root / controllers / level.relative_to("/")
            for limit_file, usage_file, prefix in _CGROUP_FILES:
                with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                    limit = int((folder / limit_file).read_text())
                    found.append(Cgroup(limit, folder / usage_file, prefix))
    limiting = [cgroup for cgroup in found if cgroup.limit < host_memory]
    return min(limiting, key=lambda cgroup: cgroup.limit, default=None)


def start_memory_guard(context: NodeContext, env: Mapping[str, str]) -> None:
    """Starts the guard if something enforces a limit. It obeys the settings of Ray's monitor."""
    if not context.has_job_memory_limit or env.get("RAY_memory_monitor_refresh_ms") == "0":
        return
    cgroup = None
    if not context.polled_memory:
        with suppress(OSError):
            membership = Path("/proc/self/cgroup").read_text()
            host_memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
            cgroup = limiting_cgroup(membership, Path("/sys/fs/cgroup"), host_memory)
        if not cgroup:
            return
    try:
        threshold = float(env.get("RAY_memory_usage_threshold") or _RAY_DEFAULT_THRESHOLD)
    except ValueError:
        raise NodeError("RAY_memory_usage_threshold must be a fraction, such as 0.9") from None
    guard = MemoryGuard(context, cgroup, threshold)
    threading.Thread(target=guard.watch, daemon=True).start()


class MemoryGuard:
    """Counts memory as the scheduler does: by `cgroup`, or else by adding up the processes."""

    def __init__(self, context: NodeContext, cgroup: Cgroup | None, threshold: float) -> None:
        self._context = context
        self._cgroup = cgroup
        self._limit = cgroup.limit if cgroup else context.resources["memory"]
        self._threshold = threshold * self._limit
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
            return self._cgroup.used()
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
        for pid in sorted(self._processes(), key=memory_of, reverse=True)[:5]:
            log(f"  {memory_of(pid) // MIB}M in {_title_of(pid)} (pid {pid})")

    def _end_largest_task(self) -> None:
        # Ray raises this score for its workers, and their children inherit it.
        own_score = _oom_score_of(os.getpid())
        tasks = [pid for pid in self._processes() if _oom_score_of(pid) > own_score]
        pid = max(tasks, key=memory_of, default=None)
        # Ending a small, idle worker would not help against a command that is itself too large.
        if not pid or (_title_of(pid) == "ray::IDLE" and memory_of(pid) < self._limit / 20):
            return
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
