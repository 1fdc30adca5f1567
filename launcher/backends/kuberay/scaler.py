"""Adds nodes to a cluster as further replicas of its RayCluster."""

from __future__ import annotations

from contextlib import suppress

from launcher.backends.base import ScaledMeanwhile, Scaler
from launcher.backends.kuberay import pod_status, replicas
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import QUEUE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import ClusterError, RequestError
from launcher.node.protocol.constants import DRAINED
from launcher.node.protocol.replicas import Replicas
from launcher.state.model import Departure, Members


class ReplicaScaler(Scaler):
    def __init__(self, store: ConfigMapStore, group: str) -> None:
        self._group = group
        self._store = store
        self._left_before: tuple[Departure, ...] | None = None
        self._seen: Replicas  # as `pending` has last read them

    def pending(self, members: Members) -> int:
        if self._left_before is None:  # `scale` asks this first
            self._left_before = members.left
        self._seen = replicas.replicas_of(self._store, self._cluster(), self._group)
        return self._seen.coming(self._joined(members), replicas.drained_names(members))

    def require_scalable(self) -> None:
        queue = self._cluster()["metadata"]["labels"].get(QUEUE_LABEL)
        if queue:
            raise RequestError(
                f"{self._store.plan.name} is in the Kueue queue {queue}, so its size is fixed",
                detail="Kueue would end all of its pods if their number changed",
                hint="a new cluster with the --nodes that you need",
            )

    def add(self, count: int, members: Members) -> None:
        replicas.change(self._store, self._seen, self._seen.patch(count))

    def withdraw(self, count: int, members: Members) -> list[str]:
        drained = replicas.drained_names(members)
        patch = self._seen.withdrawal(count, self._joined(members), drained)
        replicas.change(self._store, self._seen, patch)
        return []

    def follow_pending(self, members: Members) -> str:
        store = self._store
        job = pod_status.job_state(store, store.read_state(), self._cluster(), store.pods())
        # The agent of a node that has failed would try again and again in the same pod.
        left_since = [each for each in members.left if each not in (self._left_before or ())]
        failures = [each.why for each in left_since if each.why != DRAINED]
        if job.unschedulable or failures:
            with suppress(ScaledMeanwhile):  # the other `scale` then finds the same
                self.withdraw(self.pending(members), members)
            detail = failures[0] if failures else job.pending_reason
            raise ClusterError("the added pods cannot run", detail=detail)
        return job.pending_reason or job.reason

    def has_released(self, ids: list[str], members: Members) -> bool:
        replicas.remove_drained(self._store, self._cluster(), members)
        names = {departure.name for departure in members.left if departure.id in ids}
        return names.isdisjoint(pod["metadata"]["name"] for pod in self._store.pods())

    def _joined(self, members: Members) -> list[str]:
        return [node.name for node in members.workers_of(self._group)]

    def _cluster(self) -> Object:
        cluster = self._store.ray_cluster()
        if not cluster:
            raise ClusterError(f"{self._store.plan.name} has ended")
        return cluster
