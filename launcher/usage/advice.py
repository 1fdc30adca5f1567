"""Says what to ask for next time, where the numbers are clear. Every function here is pure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.config.plan import Resources
from launcher.node.protocol.constants import HEAD_GROUP, STORE_SHARE, UNNAMED_GROUP
from launcher.state.model import Status
from launcher.usage.nodes import NodeUsage, UsageInterval, combined
from launcher.util.text import shortened
from launcher.util.units import GIB, counted, show_rounded_time, show_size, show_time

_SHORTEST_RUN = 30  # seconds; a shorter one has too few samples
_FEWEST_GPU_SAMPLES = 10
_HEADROOM = 1.5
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
    def enough_memory(self) -> int:
        objects = self.used.object_store
        needed = self.used.total_memory * _HEADROOM + self.asked.object_store
        if not self.asked.object_store:
            needed = max(needed, self.used.total_memory - objects + objects / STORE_SHARE)
        return max(2, math.ceil(needed / GIB)) * GIB

    def memory_advice(self) -> str:
        peak = f"{show_size(self.used.total_memory)} of {show_size(self.asked.memory)}"
        fix = self.option("memory", show_size(self.enough_memory))
        return f"peak memory{self.where} was {peak}: try {fix}"

    @property
    def where(self) -> str:
        names = {UNNAMED_GROUP: "", HEAD_GROUP: " on the head"}
        return names.get(self.group, f" in the group {self.group}")


def advise(status: Status, nodes: Sequence[NodeUsage], is_queued: bool) -> list[str]:
    """Returns a sentence for each finding, the costliest first."""
    sampled = [node for node in nodes if node.overall and node.overall.seconds >= _SHORTEST_RUN]
    if not sampled:
        return []
    parts = list(_parts(status.resources, nodes))
    # A run that failed may not have come to its real work, or died of a peak between two samples.
    if status.ending and status.state == "failed" and status.ending.cause != "walltime":
        return [line for part in parts for line in _more_memory(part)]
    advice = [*_idle_gpus(sampled), *_idle_nodes(sampled)]
    for part in parts:
        advice += [*_more_memory(part), *_less_memory(part), *_fewer_cpus(part)]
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
    known = [node for node in nodes if node.gpu_samples >= _FEWEST_GPU_SAMPLES]
    shares = {node.name: node.overall.gpu_idle or 0 for node in known if node.overall}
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


def _more_memory(part: _Part) -> Iterator[str]:
    # A peak above the request comes from forked processes, whose shared memory counts for each.
    if 0.9 < part.used.total_memory / part.asked.memory <= 1:
        yield part.memory_advice()


def _less_memory(part: _Part) -> Iterator[str]:
    if part.enough_memory <= part.asked.memory / 2:
        yield part.memory_advice()


def _fewer_cpus(part: _Part) -> Iterator[str]:
    peak = part.used.peak_cpus
    given = part.asked.cpus
    # One more is for the command, and a site may ask for the same number for each GPU.
    step = part.asked.gpus or 1
    enough = math.ceil((peak * 1.25 + 1) / step) * step
    if enough > given / 2:
        return
    fix = part.option("cpus", enough)
    # The default memory shrinks with the CPUs.
    memory = min(part.enough_memory, part.asked.memory)
    if part.asked.memory * enough / given < memory:
        fix += f" with {part.option('memory', show_size(memory))}"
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
