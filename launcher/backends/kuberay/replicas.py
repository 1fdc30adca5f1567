"""Changes the number of a RayCluster's workers, and tells KubeRay which pods to remove."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import ROLE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import AccessError, ClusterError, RequestError
from launcher.node.constants import DRAINED
from launcher.state.model import Members


class WorkerGroup:
    """One of a RayCluster's `workerGroupSpecs`, as it was when the RayCluster was read."""

    def __init__(self, store: ConfigMapStore, cluster: Object, name: str) -> None:
        specs = cluster["spec"].get("workerGroupSpecs") or []
        names = [spec["groupName"] for spec in specs]
        if name not in names:
            raise ClusterError("an earlier release made this RayCluster, with no group of workers")
        self._store = store
        self._path = f"/spec/workerGroupSpecs/{names.index(name)}"
        spec = specs[names.index(name)]
        self.replicas = int(spec["replicas"])
        self._to_delete: list[str] = spec.get("scaleStrategy", {}).get("workersToDelete", [])

    def pods(self) -> list[str]:
        """Returns the names of the worker pods, except those that are being deleted."""
        return [
            pod["name"]
            for pod in (each["metadata"] for each in self._store.pods())
            if pod["labels"].get(ROLE_LABEL) == "worker"
            and "deletionTimestamp" not in pod
            and pod["name"] not in self._to_delete
        ]

    def drained_pods(self, members: Members) -> list[str]:
        """Returns the names of the pods whose nodes were drained and have left the cluster."""
        drained = _drained_names(members)
        return [pod for pod in self.pods() if pod in drained] if drained else []

    def change(self, by: int, delete: Collection[str] = ()) -> None:
        """Adds `by` to the replica count, and marks the pods in `delete` for removal.

        The server rejects the patch if someone else has changed the count since it was read.
        """
        # Set all three, because KubeRay silently clamps `replicas` to the minimum and maximum.
        keys = ("replicas", "minReplicas", "maxReplicas")
        values: dict[str, Any] = dict.fromkeys(keys, self.replicas + by)
        if delete:
            present = {pod["metadata"]["name"] for pod in self._store.pods()}
            to_delete = sorted({*self._to_delete, *delete} & present)
            values["scaleStrategy"] = {"workersToDelete": to_delete}
        patch: list[Object] = [
            {"op": "test", "path": f"{self._path}/replicas", "value": self.replicas}
        ]
        for key, value in values.items():
            patch.append({"op": "add", "path": f"{self._path}/{key}", "value": value})
        self._store.api.patch("rayclusters", self._store.plan.name, patch)


def scaled_group(store: ConfigMapStore, cluster: Object) -> WorkerGroup:
    """Returns the worker group that `scale` changes."""
    return WorkerGroup(store, cluster, store.plan.resources.worker_groups[0].name)


def remove_drained(store: ConfigMapStore, cluster: Object, members: Members) -> None:
    """Deletes the pods of drained nodes. A client does this because the head lacks permission."""
    if not _drained_names(members):
        return
    # The user may have read-only access, or another client may be doing the same.
    with suppress(AccessError, RequestError):
        group = scaled_group(store, cluster)
        pods = group.drained_pods(members)
        if pods:
            group.change(-len(pods), delete=pods)


def _drained_names(members: Members) -> set[str]:
    return {departure.name for departure in members.left if departure.why == DRAINED}
