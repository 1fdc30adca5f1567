"""Measures what this node's own processes use, from /proc. Other users' do not count."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Collection, NamedTuple

from ..host.children import Process, descendants_in, process_ids, read_processes
from ..host.memory import memory_of

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# A worker takes the name of its task or actor. The kernel keeps 15 characters of it.
_BUSY_WORKER = re.compile(r"ray::(?!IDLE|DashboardA|RuntimeEnv|dashboard|monitor|log_monito)")


class ProcessUse(NamedTuple):
    cpu_seconds: float  # since the last reading
    user_memory: int  # of the command, the tasks and the actors
    all_memory: int  # with Ray's daemons and idle workers


class ProcessMeter:
    """Follows this process and its descendants."""

    def __init__(self) -> None:
        self._own: dict[int, Process] = {}
        self._foreign: set[int] = set()  # remembered, as a shared host has thousands

    def read(self, daemons: Collection[int]) -> ProcessUse:
        """`daemons` are the processes that Ray started with, whose memory is not the user's."""
        before = self._own
        self._own = self._scan()
        memory = {pid: memory_of(pid) for pid in self._own}
        users: set[int] = set()
        for pid, process in self._own.items():  # each comes after its parent
            is_command = process.parent == os.getpid() and pid not in daemons and not _is_agent(pid)
            if is_command or process.parent in users or _BUSY_WORKER.match(process.name):
                users.add(pid)
        seconds = _ticks_between(before, self._own) / _TICKS_PER_SECOND
        return ProcessUse(seconds, sum(memory[pid] for pid in users), sum(memory.values()))

    def _scan(self) -> dict[int, Process]:
        listed = process_ids()
        self._foreign &= listed
        found = read_processes(listed - self._foreign)
        own = [os.getpid(), *descendants_in(found, os.getpid())]
        # One whose parent has just ended may be ours, and is looked at again.
        known = found.keys() | self._foreign | {0}
        strangers = found.keys() - {*own, *self._own}
        self._foreign.update(pid for pid in strangers if found[pid].parent in known)
        return {pid: found[pid] for pid in own}


def _ticks_between(before: dict[int, Process], now: dict[int, Process]) -> int:
    """Counts processes that came and went too, if their parents waited for them."""
    counted_already: dict[int, int] = {}
    for pid in before.keys() - now.keys():
        heir = pid
        while heir in before and heir not in now:
            heir = before[heir].parent
        ticks = before[pid].own_ticks + before[pid].reaped_ticks
        counted_already[heir] = counted_already.get(heir, 0) + ticks
    total = 0
    for pid, process in now.items():
        old = before.get(pid, Process(0, "", 0, 0))
        total += max(0, process.own_ticks - old.own_ticks)
        total += max(0, process.reaped_ticks - old.reaped_ticks - counted_already.get(pid, 0))
    return total


def _is_agent(pid: int) -> bool:
    """Returns whether it is one of the agent's own helpers, which run the same file."""
    with suppress(OSError):
        return os.fsencode(sys.argv[0]) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    return False


def object_store_use(ray_logs: Path) -> int:
    """Returns the bytes in the object store, from the state that the raylet keeps writing out."""
    with suppress(OSError):
        text = (ray_logs / "debug_state.txt").read_bytes()
        found = re.search(rb"- pinned objects size: (\d+)", text)
        return int(found[1]) if found else 0
    return 0
