"""The agent's child processes. It adopts every orphaned descendant, so that it can end them all."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any, Callable, Iterable, NamedTuple

TICK = 0.05  # seconds between two polls
_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    """What /proc says of one process."""

    parent: int
    name: str
    own_ticks: int  # of CPU time
    reaped_ticks: int  # of the children that it has waited for, and of theirs


class Child:
    def __init__(self, pid: int, popen: subprocess.Popen[bytes] | None = None) -> None:
        self.pid = pid
        self.popen = popen
        self.is_users = False  # whether it is a client's command, and not a helper of the agent's
        self.code: int | None = None  # as a shell gives it: 128 + N after signal N

    def signal_group(self, number: int) -> bool:
        """Signals the child's process group. Returns whether it still had any process."""
        try:
            os.killpg(self.pid, number)
        except OSError:
            return False
        return True


class Children:
    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._watched: dict[int, Child] = {}
        self._lock = threading.Lock()
        self.daemons: set[int] = set()

    def spawn(
        self, argv: list[str], set_up: Callable[[], None] = os.setpgrp, **options: Any
    ) -> Child:
        """Starts a child, which runs `set_up` first.

        By default it gets a group and no session, as schedulers that track sessions must see it.
        """
        with self._lock:
            popen = subprocess.Popen(argv, preexec_fn=set_up, **options)
            self._watched[popen.pid] = Child(popen.pid, popen)
            return self._watched[popen.pid]

    def adopted(self, name: str) -> Child | None:
        """Starts watching the adopted orphan with this program name. Returns None if it is gone."""
        with self._lock:
            for pid, process in read_processes(process_ids()).items():
                if process.parent == os.getpid() and process.name == name:
                    return self._watched.setdefault(pid, Child(pid))
        return None

    def reap(self) -> None:
        """Collects the children that have exited, and sets the `code` of those being watched."""
        with self._lock, suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                child = self._watched.pop(pid, None)
                if child:
                    killed = os.WIFSIGNALED(status)
                    child.code = 128 + os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)
                    if child.popen:
                        child.popen.returncode = child.code

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Reaps children until `condition` is true. Returns False if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        while True:
            self.reap()
            if condition():
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(TICK)

    def end_group(self, child: Child, grace: float) -> None:
        """Sends SIGTERM to the child's process group, and SIGKILL after `grace` seconds."""
        child.signal_group(signal.SIGTERM)
        if not self.wait(lambda: not child.signal_group(0), grace):
            child.signal_group(signal.SIGKILL)

    def mark_daemons(self) -> None:
        """Marks all current descendants as Ray's daemons, which `end_all` does not wait for.

        They have nothing to save, and are slow to exit.
        """
        self.daemons = set(descendants(os.getpid()))

    def of_user(self) -> dict[int, str]:
        """Returns the clients' commands, and what has been left in the background, with names."""
        with self._lock:
            helpers = {pid for pid, child in self._watched.items() if not child.is_users}
            return {
                pid: process.name
                for pid, process in read_processes(process_ids() - helpers - self.daemons).items()
                if process.parent == os.getpid() and is_alive(pid)
            }

    def end_all(self, grace: float) -> None:
        """Sends SIGTERM to every descendant, and SIGKILL after at most `grace` seconds."""
        _forbid_core_dumps()
        if _signal_descendants(signal.SIGTERM):
            time.sleep(TICK)  # lets the raylet tell the GCS that it is leaving
        self.wait(lambda: self.daemons.issuperset(descendants(os.getpid())), grace)
        self.wait(lambda: not _signal_descendants(signal.SIGKILL), 5)


def is_alive(pid: int) -> bool:
    return _state_of(pid) not in (b"Z", b"")


def is_stopped(pid: int) -> bool:
    """Returns whether a signal has stopped the process. One that a debugger holds is not."""
    return _state_of(pid) == b"T"


def _state_of(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return b""


def processes_handling(number: int, root: int) -> list[int]:
    """Returns those of `root` and its descendants that have a handler for this signal.

    A process that also handles SIGVTALRM is left out: bash handles every signal, but only to run
    its exit trap.
    """
    found = []
    for pid in [root, *descendants(root)]:
        with suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
            caught = int(file.read().partition("\nSigCgt:")[2].split()[0], 16) << 1
            if caught >> number & 1 and not caught >> signal.SIGVTALRM & 1:
                found.append(pid)
    return found


def descendants(root: int) -> list[int]:
    return descendants_in(read_processes(process_ids()), root)


def descendants_in(table: dict[int, Process], root: int) -> list[int]:
    """Returns the descendants of `root` among these processes. Each comes after its parent."""
    children_of: dict[int, list[int]] = {}
    for pid, process in table.items():
        children_of.setdefault(process.parent, []).append(pid)
    found = list(children_of.get(root, []))
    for pid in found:
        found += children_of.get(pid, [])
    return found


def session_members(leader: int) -> list[int]:
    """Returns this process's descendants in the session that `leader` began."""
    found = []
    for pid in descendants(os.getpid()):
        with suppress(OSError):
            if os.getsid(pid) == leader:
                found.append(pid)
    return found


def _signal_descendants(number: int) -> int:
    found = descendants(os.getpid())
    for pid in found:
        with suppress(OSError):
            os.kill(pid, number)
    return len(found)


def _forbid_core_dumps() -> None:
    """Ray's processes may crash as they are ended, and would dump core in the user's folder."""
    for pid in descendants(os.getpid()):
        with suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))


def process_ids() -> set[int]:
    return {int(entry) for entry in os.listdir("/proc") if entry.isdigit()}


def read_processes(pids: Iterable[int]) -> dict[int, Process]:
    """Returns those of these processes that still exist, by their IDs."""
    table = {}
    for pid in sorted(pids):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            name, _, rest = file.read(1024).partition(b"(")[2].rpartition(b")")
            fields = rest.split()
            own_ticks = int(fields[11]) + int(fields[12])
            reaped_ticks = int(fields[13]) + int(fields[14])
            table[pid] = Process(int(fields[1]), os.fsdecode(name), own_ticks, reaped_ticks)
    return table
