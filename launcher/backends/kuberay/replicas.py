"""Changes the number of a RayCluster's workers, naming each pod that is to go."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import AccessError, ClusterError, RequestError
from launcher.node.constants import DRAINED

_GROUP = "/spec/workerGroupSpecs/0"


def count(cluster: Object) -> int:
    return int(_group(cluster)["replicas"])


def worker_pods(record: ConfigMapStore, cluster: Object) -> list[str]:
    """Those that count among its replicas."""
    doomed = _doomed(cluster)
    pods = [pod["metadata"] for pod in record.pods()]
    workers = [pod for pod in pods if pod["labels"].get("ray.io/node-type") == "worker"]
    return [p["name"] for p in workers if "deletionTimestamp" not in p and p["name"] not in doomed]


def change(record: ConfigMapStore, cluster: Object, by: int, pods: Collection[str] = ()) -> None:
    """It is refused if another has changed the count since `cluster` was read."""
    now = count(cluster)
    # KubeRay silently keeps the count between the other two.
    values: dict[str, Any] = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), now + by)
    if pods:
        present = {pod["metadata"]["name"] for pod in record.pods()}
        values["scaleStrategy"] = {"workersToDelete": sorted({*_doomed(cluster), *pods} & present)}
    steps: list[Object] = [{"op": "test", "path": f"{_GROUP}/replicas", "value": now}]
    steps += [{"op": "add", "path": f"{_GROUP}/{key}", "value": v} for key, v in values.items()]
    record.api.patch("rayclusters", record.plan.name, steps)


def drained_pods(record: ConfigMapStore, cluster: Object, members: dict[str, Any]) -> list[str]:
    names = {node["name"] for node in members["left"] if node["why"] == DRAINED}
    return [pod for pod in worker_pods(record, cluster) if pod in names] if names else []


def remove_drained(record: ConfigMapStore, cluster: Object, members: dict[str, Any]) -> None:
    """Any client does it, for the head has no right to change its RayCluster."""
    with suppress(AccessError, RequestError):  # one who may only look, or a race with another
        if pods := drained_pods(record, cluster, members):
            change(record, cluster, -len(pods), pods)


def _doomed(cluster: Object) -> list[str]:
    return list(_group(cluster).get("scaleStrategy", {}).get("workersToDelete", []))


def _group(cluster: Object) -> Object:
    if not (groups := cluster["spec"].get("workerGroupSpecs")):
        raise ClusterError("an earlier release made this RayCluster, with no group of workers")
    return dict(groups[0])
