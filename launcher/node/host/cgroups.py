"""Reads the memory limit and the usage of the cgroup that a job runs in."""

from __future__ import annotations

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_ROOT = "/sys/fs/cgroup"
_V2_LIMIT = "memory.max"
_V1_LIMIT = "memory.limit_in_bytes"


class Cgroup(NamedTuple):
    folder: Path
    limit: float  # infinite if it has none
    is_v1: bool

    def used(self) -> int:
        """Returns the bytes in use, without those that the kernel drops at the limit.

        Those are the file cache, and what it knows of each file that was listed.
        """
        counts = self._counts()
        cache = counts["active_file"] + counts["inactive_file"]
        if not self.is_v1:
            return self._number("memory.current") - cache - counts.get("slab_reclaimable", 0)
        kernel = 0
        with suppress(OSError):  # v1 does not say how much of it is reclaimable, but most is
            kernel = self._number("memory.kmem.usage_in_bytes")
        return self._number("memory.usage_in_bytes") - cache - kernel

    def polled_by_slurm(self) -> int:
        """Returns the figure of jobacct_gather/cgroup, which in v1 has no files in RAM."""
        return self._counts()["rss"] if self.is_v1 else self.used()

    def in_ramdisks(self) -> int:
        return self._counts().get("shmem", 0)

    def _counts(self) -> dict[str, int]:
        words = (self.folder / "memory.stat").read_text().split()
        counts = dict(zip(words[::2], map(int, words[1::2])))
        prefix = "total_" if self.is_v1 else ""  # v1's other counts leave out the cgroups below
        return {name[len(prefix) :]: n for name, n in counts.items() if name.startswith(prefix)}

    def _number(self, name: str) -> int:
        return int((self.folder / name).read_text())


def own_cgroups(host_pid: int) -> list[Cgroup]:
    """Returns those above this process. `host_pid` is a process of ours outside any container."""
    membership = Path("/proc/self/cgroup").read_text()
    host_memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    # A setuid Apptainer mounts a new /sys, which has no cgroups.
    for root in (_ROOT, f"/proc/{host_pid}/root{_ROOT}"):
        if found := cgroups_of(membership, Path(root), host_memory):
            return found
    return []


def cgroups_of(membership: str, root: Path, host_memory: int) -> list[Cgroup]:
    """Returns the memory cgroups of a process, outermost first, from its /proc/PID/cgroup."""
    found = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for level in reversed([Path(path), *Path(path).parents]):
            folder = root / controllers / level.relative_to("/")
            with suppress(OSError):
                text = (folder / (_V1_LIMIT if controllers else _V2_LIMIT)).read_text().strip()
                is_limited = text.isdecimal() and int(text) < host_memory
                found.append(
                    Cgroup(folder, int(text) if is_limited else math.inf, bool(controllers))
                )
    return found
