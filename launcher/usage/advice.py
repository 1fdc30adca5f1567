"""Says what to ask for next time, where the numbers are clear. Every function here is pure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.config.plan import Resources
from launcher.node.constants import HEAD_GROUP, UNNAMED_GROUP
from launcher.state.model import Status
from launcher.usage.nodes import NodeUsage, UsageInterval, combined
from launcher.util.text import shortened
from launcher.util.units import GIB, counted, show_rounded_time, show_size, show_time

_SHORTEST_RUN = 30  # seconds; a shorter one has too few samples
_HEADROOM = 1.5
_STORE_SHARE = 0.25  # about what the object store gets of a node's memory
_IDLE_CPUS = 0.25  # Ray's own daemons stay below this


class _Part(NamedTuple):
    """The nodes whose size one set of options chooses."""

    group: str
    asked: Resources
    used: UsageInterval

    def option(self, key: str, value: object) -> str:
        if self.group == UNNAMED_GROUP:
            return f"--{key} {value}"
        if self.group == HEAD_GROUP:
            return f"--head-{key} {value}"
        return f"{key}={value} in --workers {self.group}"

    @property
    def where(self) -> str:
        names = {UNNAMED_GROUP: "", HEAD_GROUP: " on the head"}
        return names.get(self.group, f" in the group {self.group}")


def advise(status: Status, nodes: Sequence[NodeUsage], is_queued: bool) -> list[str]:
    """Returns a sentence for each finding, the costliest first."""
    sampled = [node for node in nodes if node.overall and node.overall.seconds >= _SHORTEST_RUN]
    if not sampled:
        return []
    # The peak that ends a job for want of memory falls between two samples.
    ran_out = bool(status.ending and status.ending.cause == "memory")
    advice = [*_idle_gpus(sampled), *_idle_nodes(sampled)]
    for part in _parts(status.resources, nodes):
        advice += [] if ran_out else _memory(part)
        advice += _cpus(part)
    return [*advice, *_walltime(status)] if is_queued else advice


def _parts(asked: Resources, nodes: Sequence[NodeUsage]) -> Iterator[_Part]:
    intervals: dict[str, list[UsageInterval]] = {}
    for node in nodes:
        is_like_workers = node.group == HEAD_GROUP and not asked.head_job
        group = UNNAMED_GROUP if is_like_workers else node.group
        intervals.setdefault(group, []).extend(node.intervals)
    for group, found in intervals.items():
        if sum(each.seconds for each in found) >= _SHORTEST_RUN:
            yield _Part(group, asked.of_group(group), combined(found))


def _idle_gpus(nodes: Sequence[NodeUsage]) -> Iterator[str]:
    shares = {node.name: node.overall.gpu_idle or 0 for node in nodes if node.overall}
    idle = {name: share for name, share in shares.items() if share >= 0.5}
    if idle:
        least = f"{min(idle.values()):.0%}"
        share = least if least == f"{max(idle.values()):.0%}" else f"at least {least}"
        yield f"the GPUs on {shortened(list(idle))} were idle for {share} of the run"


def _idle_nodes(nodes: Sequence[NodeUsage]) -> Iterator[str]:
    def has_worked(node: NodeUsage) -> bool:
        used = node.overall
        return not used or used.cpus > _IDLE_CPUS or used.peak_cpus > 0.8 or bool(used.peak_gpu)

    busy = {node.name for node in nodes if has_worked(node)}
    idle = [node.name for node in nodes if node.group != HEAD_GROUP and node.name not in busy]
    if idle:
        yield f"{shortened(list(dict.fromkeys(idle)))} did next to nothing: try fewer nodes"


def _memory(part: _Part) -> Iterator[str]:
    peak = part.used.total_memory
    given = part.asked.memory
    for_objects = 0 if part.asked.object_store else part.used.object_store / _STORE_SHARE
    needed = max(peak * _HEADROOM + part.asked.object_store, for_objects)
    enough = max(2, math.ceil(needed / GIB)) * GIB
    if peak > 0.9 * given or enough <= given / 2:
        fix = part.option("memory", show_size(enough))
        yield f"peak memory{part.where} was {show_size(peak)} of {show_size(given)}: try {fix}"


def _cpus(part: _Part) -> Iterator[str]:
    peak = part.used.peak_cpus
    given = part.asked.cpus
    # One more is for the command, and a site may ask for the same number for each GPU.
    step = part.asked.gpus or 1
    enough = math.ceil((peak * 1.25 + 1) / step) * step
    if enough <= given / 2:
        fix = part.option("cpus", enough)
        yield f"at most {peak:.1f} of {counted(given, 'CPU')}{part.where} were busy: try {fix}"


def _walltime(status: Status) -> Iterator[str]:
    given = status.resources.time or 0
    used = status.time_used
    if not (used and status.command and status.state == "succeeded" and status.attempt == 1):
        return
    enough = math.ceil(2 * used / 600) * 600
    if enough <= given / 4:
        took = f"it took {show_rounded_time(used)} of {show_time(given)}"
        yield f"{took}: try --time {show_time(enough)}, which may start sooner"
