"""The paths, ports and settings of a pod, on which the manifests and the agent must agree."""

from pathlib import Path
from typing import TypedDict, cast

from .schema import Plan, Ports

INPUTS = Path("/var/run/launcher")
HOME = Path("/launcher")
CLUSTER = HOME / "cluster"
WORKDIR = HOME / "workdir"
WORKDIR_TAKEN = HOME / "workdir.taken"  # whatever changes after this file is a result
CLAIM_MOUNT = HOME / "results"  # only the head mounts the claim, as most are ReadWriteOnce
LOCAL_INPUTS = HOME / "local"
INPUT_ROOT = HOME / "site"  # for the inputs of a cluster that has no volume
# A pod has a network of its own, and KubeRay's Service and probes expect Ray's usual ports.
PORTS = Ports(agent=6378, gcs=6379, dashboard=8265, health=52365, metrics=8080)
OFFSETS = "offsets.json"
RESULTS = "results.tar.gz"
READER = "reader.json"  # how to start a pod that reads the results once the cluster has gone


class KubeSettings(TypedDict):
    """The keys under `kube` in plan.json that the agent reads."""

    namespace: str
    stem: str  # the prefix of the names of the cluster's objects
    lasting: str  # a folder on a PVC for results, or ""
    claim: str  # the name of that PVC, if it is the cluster's own
    shared: list[str]  # where every pod has mounted a PVC of the user's for writing
    open_dashboard: bool


class _PodPlan(Plan):
    kube: KubeSettings


def kube_settings(plan: Plan) -> KubeSettings:
    return cast(_PodPlan, plan)["kube"]
