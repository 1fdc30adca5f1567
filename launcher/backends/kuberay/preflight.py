"""Checks a namespace before anything is built or created in it."""

from __future__ import annotations

from collections.abc import Sequence

from launcher.backends.base import NameCheck
from launcher.backends.kuberay import manifests
from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.manifests import PodInputs
from launcher.backends.kuberay.store import stores_in
from launcher.config.plan import Mount, Plan
from launcher.errors import AccessError, ClusterError, RequestError
from launcher.util.progress import log

_RIGHTS = {
    "rayclusters": ("create", "get", "delete"),
    "configmaps": ("create", "get", "list", "patch", "delete"),
    "secrets": ("create", "get"),
    "jobs": ("create", "get", "patch", "delete"),
    "serviceaccounts": ("create",),
    "roles": ("create",),
    "rolebindings": ("create",),
    "pods": ("list",),
    "pods/portforward": ("get",),
}
_KINDS = {"pvc": "persistentvolumeclaims", "secret": "secrets", "configmap": "configmaps"}


def require_fit(api: Api, plan: Plan, inputs: PodInputs, require_free_name: NameCheck) -> None:
    """Raises an error if the namespace is certain to reject the cluster."""
    require_kuberay(api)
    require_rights(api)
    _require_free_name(api, plan.name, require_free_name)
    require_referenced_objects(api, inputs.user_secrets, inputs.service_account, plan.mounts)
    # A server-side dry run finds a bad pod patch now, rather than after a long build.
    for body in (manifests.timer(plan, inputs), manifests.ray_cluster(plan, inputs)):
        api.create(body, dryRun="All")


def require_kuberay(api: Api) -> None:
    """Raises RequestError if the server does not have KubeRay's CRD."""
    served = api.call("GET", "/apis/ray.io/v1", absent=(404,)) or {}
    if not any(each["name"] == "rayclusters" for each in served.get("resources", [])):
        raise RequestError(
            f"{api.login.server} has no KubeRay: the CRD of ray.io/v1 RayClusters is missing",
            hint="ask its administrators for the KubeRay operator, or Ray in OpenShift AI",
        )


def require_rights(api: Api) -> None:
    """Raises AccessError, listing the missing verbs, if RBAC forbids anything that `up` does."""
    missing = []
    for kind, verbs in _RIGHTS.items():
        denied = [verb for verb in verbs if not api.is_allowed(verb, kind)]
        if denied:
            missing.append(f"{kind}: {', '.join(denied)}")
    if missing:
        raise AccessError(
            f"you lack rights in the namespace {api.namespace}, or it does not exist",
            detail="\n".join(missing),
            hint="another --namespace; or ask for the `admin` role there, and for RayClusters",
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


def holds_storage_keys(api: Api, secrets: Sequence[str]) -> bool:
    """Returns whether one of the named Secrets has an S3 access key."""
    held = {key for name in secrets for key in (api.get("secrets", name) or {}).get("data", {})}
    return bool(held & {"AWS_ACCESS_KEY_ID", "MINIO_ACCESS_KEY"})


def default_queue(api: Api) -> str:
    """Returns the name of the namespace's default Kueue queue, or "" if it has none."""
    for queue in api.find_if_allowed("localqueues"):
        if queue["metadata"].get("annotations", {}).get("kueue.x-k8s.io/default-queue") == "true":
            log.info("Using the namespace's default queue, %s", queue["metadata"]["name"])
            return str(queue["metadata"]["name"])
    return ""


def take_name(api: Api, name: str, require_free_name: NameCheck) -> None:
    """Frees `name` by removing the user's own ended cluster of that name, if there is one.

    That cluster's logs are kept on this machine. Raises ClusterError if the name is in use.
    """
    _require_free_name(api, name, require_free_name)
    for earlier in stores_in(api, name):
        if earlier.placement.owner == api.user:
            earlier.dispose()


def _require_free_name(api: Api, name: str, require_free_name: NameCheck) -> None:
    earlier = stores_in(api, name)
    require_free_name(earlier)
    if api.get("rayclusters", name) and not any(store.ray_cluster() for store in earlier):
        raise ClusterError(
            f"{api.namespace} has a RayCluster named {name} already, which launcher did not make",
            hint="another --name; `launcher submit --address` can send it a job",
        )
