"""The paths, ports and settings of a pod, on which the manifests and the agent must agree."""

from pathlib import Path
from typing import TypedDict, cast

from .schema import Plan, Ports

INPUTS = Path("/var/run/launcher")
HOME = Path("/launcher")
CLUSTER = HOME / "cluster"
WORKDIR = HOME / "workdir"
# A pod has a network of its own, and KubeRay's Service and probes expect Ray's usual ports.
PORTS = Ports(agent=6378, gcs=6379, dashboard=8265, health=52365, metrics=8080)
OFFSETS = "offsets.json"
RESULTS = "results.tar.gz"
RAY_RESULTS = "ray-results.json"  # the folders that were written in the head's ~/ray_results


class KubeSettings(TypedDict):
    """The keys under `kube` in plan.json that the agent reads."""

    namespace: str
    stem: str  # the prefix of the names of the cluster's objects
    lasting: str  # a folder on a PVC for results and Ray's logs, or ""
    open_dashboard: bool


class _PodPlan(Plan):
    kube: KubeSettings


def kube_settings(plan: Plan) -> KubeSettings:
    return cast(_PodPlan, plan)["kube"]
