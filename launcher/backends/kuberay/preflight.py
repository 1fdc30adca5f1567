"""Checks a namespace before anything is built or created in it."""

from __future__ import annotations

from collections.abc import Sequence

from launcher.backends.base import NameCheck
from launcher.backends.kuberay import manifests, quotas
from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.manifests import PodInputs
from launcher.backends.kuberay.store import ConfigMapStore, stores_in
from launcher.config.plan import Mount, Plan
from launcher.errors import ClusterError, RequestError

_KINDS = {"pvc": "persistentvolumeclaims", "secret": "secrets", "configmap": "configmaps"}


def require_fit(api: Api, plan: Plan, inputs: PodInputs, require_free_name: NameCheck) -> str:
    """Raises an error if the namespace is certain to reject the cluster.

    Returns the Kueue queue that the cluster would be in, which the server may have chosen.
    """
    _require_free_name(api, plan.name, require_free_name)
    require_referenced_objects(api, inputs.user_secrets, inputs.service_account, plan.mounts)
    cluster = manifests.ray_cluster(plan, inputs)
    # A server-side dry run finds a bad pod patch now, rather than after a long build.
    api.create(manifests.timer(plan, inputs), dryRun="All")
    accepted = api.create(cluster, dryRun="All") or {}
    quotas.require_quota(api, cluster)
    labels = accepted.get("metadata", {}).get("labels", {})
    return str(labels.get(manifests.QUEUE_LABEL, plan.resources.partition))


def require_kuberay(api: Api) -> None:
    """Raises RequestError if the server does not have KubeRay's CRD."""
    served = api.call("GET", "/apis/ray.io/v1", absent=(404,)) or {}
    if not any(each["name"] == "rayclusters" for each in served.get("resources", [])):
        raise RequestError(
            f"{api.login.server} has no KubeRay: the CRD of ray.io/v1 RayClusters is missing",
            hint="ask its administrators for the KubeRay operator, or Ray in OpenShift AI",
        )


def require_referenced_objects(
    api: Api, secrets: Sequence[str], account: str, mounts: Sequence[Mount]
) -> None:
    """Raises RequestError if a Secret, service account or volume that the user named is missing."""
    wanted = [("secrets", name) for name in secrets]
    if account:
        wanted.append(("serviceaccounts", account))
    for mount in mounts:
        kind, _, name = mount.source.partition(":")
        wanted.append((_KINDS[kind], name))
    for kind, name in wanted:
        if not api.get(kind, name):
            raise RequestError(f"{api.namespace} has no {kind[:-1]} {name}")


def variables_in(api: Api, secrets: Sequence[str]) -> set[str]:
    """Returns the names of the variables to which these Secrets give a value."""
    found = ((api.get("secrets", name) or {}).get("data", {}) for name in secrets)
    return {key for data in found for key, value in data.items() if value}


def default_queue(api: Api) -> str:
    """Returns the name of the namespace's default Kueue queue, or "" if it has none.

    CodeFlare marks it with an annotation, and Kueue and OpenShift AI name it `default`.
    """
    queues = [queue["metadata"] for queue in api.find_if_allowed("localqueues")]
    mark = ("kueue.x-k8s.io/default-queue", "true")
    marked = [queue for queue in queues if mark in queue.get("annotations", {}).items()]
    named = [queue for queue in queues if queue["name"] == "default"]
    return next((str(queue["name"]) for queue in [*marked, *named]), "")


def assigns_users(api: Api) -> bool:
    """Returns whether the server chooses each pod's user, as OpenShift does."""
    return bool(api.call("GET", "/apis/security.openshift.io/v1", absent=(403, 404)))


def take_name(api: Api, name: str, require_free_name: NameCheck) -> None:
    """Frees `name` by removing the user's own ended cluster of that name, if there is one.

    That cluster's logs are kept on this machine. Raises ClusterError if the name is in use.
    """
    # A second listing could hold a live cluster that another `up` has made since the check.
    for earlier in _require_free_name(api, name, require_free_name):
        if earlier.placement.owner == api.user:
            earlier.dispose()


def _require_free_name(api: Api, name: str, require_free_name: NameCheck) -> list[ConfigMapStore]:
    """Returns the clusters of this name, which have all ended. Raises ClusterError otherwise."""
    earlier = stores_in(api, name)
    require_free_name(earlier)
    if api.get("rayclusters", name) and not any(store.ray_cluster() for store in earlier):
        raise ClusterError(
            f"{api.namespace} has a RayCluster named {name} already, which launcher did not make",
            hint="another --name; `launcher submit --address` can send it a job",
        )
    return earlier
