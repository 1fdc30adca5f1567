"""Changes the number of a RayCluster's workers, and tells KubeRay which pods to remove."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any, Collection, Iterable

from .autoscaler import NodeSupply, Outlook
from .constants import DRAINED
from .groups import Group
from .members import Member
from .pod_record import PodRecord

_GROUP_OF_POD = "ray.io/group"
_READ_SECONDS = 5


class Replicas:
    """One of a RayCluster's `workerGroupSpecs`, and its pods, as they were when they were read.

    Raises LookupError if the RayCluster has no such group.
    """

    def __init__(self, cluster: dict[str, Any], pods: Iterable[dict[str, Any]], name: str) -> None:
        specs = cluster["spec"].get("workerGroupSpecs") or []
        index = {spec["groupName"]: index for index, spec in enumerate(specs)}[name]
        self._path = f"/spec/workerGroupSpecs/{index}"
        self.count = int(specs[index]["replicas"])
        named = specs[index].get("scaleStrategy", {}).get("workersToDelete", [])
        own = [pod["metadata"] for pod in pods]
        own = [pod for pod in own if pod["labels"].get(_GROUP_OF_POD) == name]
        self._to_delete = {pod["name"] for pod in own} & set(named)
        self.pods = [
            pod["name"]
            for pod in own
            if "deletionTimestamp" not in pod and pod["name"] not in named
        ]

    def coming(self, joined: Collection[str], drained: Collection[str]) -> int:
        """Returns the number of replicas that are not yet among the pods that have `joined`."""
        return max(0, self.count - len(joined) - len(set(drained).intersection(self.pods)))

    def patch(self, by: int, delete: Collection[str] = ()) -> list[dict[str, Any]]:
        """Returns the JSON patch that adds `by` replicas, and marks the pods in `delete`.

        The server rejects it if someone else has changed the count since it was read.
        """
        # Set all three, because KubeRay silently clamps `replicas` to the minimum and maximum.
        keys = ("replicas", "minReplicas", "maxReplicas")
        values: dict[str, Any] = dict.fromkeys(keys, self.count + by)
        if delete:
            values["scaleStrategy"] = {"workersToDelete": sorted({*self._to_delete, *delete})}
        patch = [{"op": "test", "path": f"{self._path}/replicas", "value": self.count}]
        for key, value in values.items():
            patch.append({"op": "add", "path": f"{self._path}/{key}", "value": value})
        return patch

    def withdrawal(
        self, count: int, joined: Collection[str], drained: Collection[str]
    ) -> list[dict[str, Any]]:
        """Returns the patch that gives up `count` of the replicas that are coming."""
        not_joined = [pod for pod in self.pods if pod not in joined and pod not in drained]
        # A replica that has no pod yet goes first, and needs no name.
        without_pod = self.coming(joined, drained) - len(not_joined)
        return self.patch(-count, delete=not_joined[: max(0, count - without_pod)])


class ReplicaSupply(NodeSupply):
    """The autoscaler's nodes on Kubernetes."""

    def __init__(self, record: PodRecord, groups: list[Group]) -> None:
        self._record = record
        self._names = [group.name for group in groups]
        self._replicas: dict[str, Replicas] = {}
        self._next_read = 0.0
        self._ordered: Counter[str] = Counter()  # of the coming nodes, those that `add` asked for
        self._failed: set[str] = set()

    def look(self, members: list[Member]) -> Outlook:
        if time.monotonic() >= self._next_read:
            self._read()
            self._remove_drained(members)
        outlook = Outlook(Counter(), set())
        for name, replicas in self._replicas.items():
            outlook.coming[name] = replicas.coming(_joined(members, name), _drained(members))
        self._ordered &= outlook.coming
        for member in members:
            if member.gone and not (member.facts or member.draining or member.id in self._failed):
                self._failed.add(member.id)
                outlook.failed.add(member.group)
        return outlook

    def add(self, group: Group, count: int, members: list[Member]) -> int:
        self._read()
        self._change(self._replicas[group.name].patch(count))
        self._ordered[group.name] += count
        return count

    def withdraw(self, group: Group, count: int, members: list[Member]) -> int:
        if not self._ordered[group.name]:
            return 0
        self._read()
        replicas = self._replicas[group.name]
        # A pod that has reached the head is about to take work, so it is left to become idle.
        reached = [each.name for each in members if each.group == group.name and not each.gone]
        count = min(count, self._ordered[group.name], replicas.coming(reached, _drained(members)))
        if count:
            self._change(replicas.withdrawal(count, reached, _drained(members)))
            self._ordered[group.name] -= count
        return count

    def can_release(self, member: Member, members: list[Member]) -> bool:
        return True

    def _remove_drained(self, members: list[Member]) -> None:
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
        self._next_read = time.monotonic() + _READ_SECONDS


def _joined(members: list[Member], group: str) -> list[str]:
    return [member.name for member in members if member.is_up and member.group == group]


def _drained(members: list[Member]) -> set[str]:
    return {member.name for member in members if member.gone and member.leaving_reason == DRAINED}
