"""The figures and words that the agent and the client must agree on."""

from __future__ import annotations

import re

MIB = 1 << 20
# What Ray's own processes take before any task runs.
HEAD_OVERHEAD = 1024 * MIB
WORKER_OVERHEAD = 512 * MIB
SMALLEST_STORE = 80 * MIB
RAY_NEEDS = HEAD_OVERHEAD + 512 * MIB
# With statistics off, Ray still reports that they are off, so the URL has no host.
# Images carry these too: a change means raising RECIPE in build/builder.py.
NO_USAGE_REPORT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere:"}
# Why a node left, if `scale` sent it away.
DRAINED = "was drained"
# What the lease file holds once its owner has let the cluster go.
RELEASED = "released"


def split_memory(memory: int, staged: int, overhead: int, store_room: int) -> tuple[int, int]:
    """The object store and the heap that fit in `memory` beside the staged files and Ray."""
    spare = max(memory - staged - overhead, 2 * SMALLEST_STORE)
    store = max(SMALLEST_STORE, min(spare * 3 // 10, store_room * 9 // 10))
    return store, spare - store


def limits_needed(cpus: int) -> dict[str, int]:
    """About what Ray needs of open files, and of processes and threads, by `ulimit`'s flag."""
    return {"-n": 256 + 8 * cpus, "-u": 400 + 24 * cpus}


def release_of(version: str) -> list[int]:
    """The first two numbers in the text, for comparing."""
    return [int(part) for part in re.findall(r"\d+", version)[:2]]
