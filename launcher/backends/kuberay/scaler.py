"""Further nodes as further replicas of a RayCluster."""

from __future__ import annotations

from launcher.backends.batch.growth import Members
from launcher.backends.kuberay import pod_status, replicas
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import ClusterError
from launcher.node.constants import DRAINED


class Pods:
    def __init__(self, record: ConfigMapStore) -> None:
        self._record = record
        self._left_before = list((record.read_state().members or {}).get("left", ()))

    def pending(self, members: Members) -> int:
        cluster = self._cluster()
        drained = replicas.drained_pods(self._record, cluster, members)
        return max(0, replicas.count(cluster) - len(drained) - len(members["nodes"][1:]))

    def add(self, count: int, members: Members) -> None:
        replicas.change(self._record, self._cluster(), count)

    def withdraw(self, count: int, members: Members) -> list[str]:
        cluster = self._cluster()
        taken = {node["name"] for node in members["nodes"]}
        taken.update(replicas.drained_pods(self._record, cluster, members))
        spare = [pod for pod in replicas.worker_pods(self._record, cluster) if pod not in taken]
        unmade = self.pending(members) - len(spare)  # those need no name
        replicas.change(self._record, cluster, -count, spare[: max(0, count - unmade)])
        return []

    def pending_reason(self, members: Members) -> str:
        job = pod_status.job_of(self._record, self._cluster())
        # Its agent would try again and again in the same pod.
        lost = [
            node
            for node in members["left"]
            if node not in self._left_before and node["why"] != DRAINED
        ]
        if job.unschedulable or lost:
            self.withdraw(self.pending(members), members)
            raise ClusterError(
                "the added pods cannot run", detail=lost[0]["why"] if lost else job.pending_reason
            )
        return job.pending_reason or job.reason

    def has_released(self, ids: list[str], members: Members) -> bool:
        replicas.remove_drained(self._record, self._cluster(), members)
        names = {node["name"] for node in members["left"] if node["id"] in ids}
        return not names & {pod["metadata"]["name"] for pod in self._record.pods()}

    def _cluster(self) -> Object:
        if not (cluster := self._record.ray_cluster()):
            raise ClusterError(f"{self._record.plan.name} has ended")
        return cluster
