"""Gets the autoscaler's nodes on Kubernetes, as replicas of the RayCluster."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..protocol.constants import DRAINED, HEAD_GROUP
from ..protocol.groups import Group
from ..protocol.replicas import Replicas
from ..scaling.members import Members
from ..scaling.supply import NodeSupply, Outlook
from .record import PodRecord

_READ_SECONDS = 5


class ReplicaSupply(NodeSupply):
    """The autoscaler's nodes on Kubernetes."""

    def __init__(self, record: PodRecord, groups: list[Group]) -> None:
        self._record = record
        self._names = [group.name for group in groups if group.name != HEAD_GROUP]
        self._replicas: dict[str, Replicas] = {}
        self._next_read = 0.0
        self._ordered: Counter[str] = Counter()  # of the coming nodes, those that `add` asked for
        self._failed: set[str] = set()

    def look(self, members: Members, now: float) -> Outlook:
        if now >= self._next_read:
            self._read()
            self._next_read = now + _READ_SECONDS
            self._remove_drained(members)
        outlook = Outlook(Counter(), set())
        for name, replicas in self._replicas.items():
            outlook.coming[name] = replicas.coming(_joined(members, name), _drained(members))
        self._ordered &= outlook.coming
        for member in members.all():
            if member.gone and not (member.facts or member.draining or member.id in self._failed):
                self._failed.add(member.id)
                outlook.failed.add(member.group)
        return outlook

    def add(self, group: Group, count: int, members: Members) -> int:
        seen = self._replicas[group.name].generation
        self._read()
        if self._replicas[group.name].generation != seen:
            return 0
        self._change(self._replicas[group.name].patch(count))
        self._ordered[group.name] += count
        return count

    def withdraw(self, group: Group, count: int, members: Members) -> int:
        if not self._ordered[group.name]:
            return 0
        self._read()
        replicas = self._replicas[group.name]
        # A pod that has reached the head is about to take work, so it is left to become idle.
        reached = [
            each.name for each in members.all() if each.group == group.name and not each.gone
        ]
        count = min(count, self._ordered[group.name], replicas.coming(reached, _drained(members)))
        if count:
            self._change(replicas.withdrawal(count, reached, _drained(members)))
            self._ordered[group.name] -= count
        return count

    def _remove_drained(self, members: Members) -> None:
        for name in self._names:
            pods = _drained(members).intersection(self._replicas[name].pods)
            if pods:
                self._change(self._replicas[name].patch(-len(pods), delete=pods))

    def _change(self, patch: list[dict[str, Any]]) -> None:
        self._record.patch_ray_cluster(patch)
        self._read()

    def _read(self) -> None:
        cluster, pods = self._record.ray_cluster_and_pods()
        self._replicas = {name: Replicas(cluster, pods, name) for name in self._names}


def _joined(members: Members, group: str) -> list[str]:
    return [member.name for member in members.all() if member.is_up and member.group == group]


def _drained(members: Members) -> set[str]:
    return {
        member.name for member in members.all() if member.gone and member.leaving_reason == DRAINED
    }
