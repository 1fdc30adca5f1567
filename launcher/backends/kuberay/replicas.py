"""A client's changes to the replicas of a RayCluster's groups."""

from __future__ import annotations

from contextlib import suppress

from launcher.backends.base import ScaledMeanwhile
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import AccessError, ClusterError, RequestError
from launcher.node.protocol.constants import DRAINED
from launcher.node.protocol.replicas import Replicas
from launcher.state.model import Members


def replicas_of(store: ConfigMapStore, cluster: Object, group: str) -> Replicas:
    try:
        return Replicas(cluster, store.pods(), group)
    except LookupError:
        message = "an earlier release made this RayCluster, with no group of workers"
        raise ClusterError(message) from None


def change(store: ConfigMapStore, seen: Replicas, patch: list[Object]) -> None:
    """Applies a patch that was made from `seen`. Raises ScaledMeanwhile if that is out of date."""
    try:
        store.api.patch("rayclusters", store.plan.name, patch)
    except RequestError:
        cluster = store.ray_cluster()
        if not cluster or cluster["metadata"]["generation"] != seen.generation:
            raise ScaledMeanwhile from None
        raise


def remove_drained(store: ConfigMapStore, cluster: Object, members: Members) -> None:
    """Deletes the pods of drained nodes. Only an autoscaling head has permission to."""
    drained = drained_names(members)
    for group in store.plan.resources.worker_groups if drained else ():
        # The user may have read-only access, or someone else may be doing the same.
        with suppress(AccessError, RequestError, ScaledMeanwhile):
            replicas = replicas_of(store, cluster, group.name)
            pods = drained.intersection(replicas.pods)
            if pods:
                change(store, replicas, replicas.patch(-len(pods), delete=pods))


def drained_names(members: Members) -> set[str]:
    return {departure.name for departure in members.left if departure.why == DRAINED}
