"""What Kubernetes can be asked before anything is built or made."""

from __future__ import annotations

from collections.abc import Sequence

from launcher.backends.kuberay import manifests
from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.manifests import Extras
from launcher.backends.kuberay.store import records_in
from launcher.config.plan import Mount, Plan
from launcher.errors import AccessError, ClusterError, RequestError
from launcher.lifecycle.reconcile import reconcile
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


def require_fit(api: Api, plan: Plan, extras: Extras) -> None:
    require_kuberay(api)
    require_rights(api)
    _require_free_name(api, plan.name)
    require_named(api, extras.user_secrets, extras.service_account, plan.mounts)
    # The server's word on a patch comes now, and not after a build.
    for body in (manifests.timer(plan, extras), manifests.ray_cluster(plan, extras)):
        api.create(body, dryRun="All")


def require_kuberay(api: Api) -> None:
    served = api.call("GET", "/apis/ray.io/v1", absent=(404,)) or {}
    if not any(each["name"] == "rayclusters" for each in served.get("resources", [])):
        raise RequestError(
            f"{api.login.server} has no KubeRay: the CRD of ray.io/v1 RayClusters is missing",
            hint="ask its administrators for the KubeRay operator, or Ray in OpenShift AI",
        )


def require_rights(api: Api) -> None:
    lacking = {kind: [v for v in verbs if not api.may(v, kind)] for kind, verbs in _RIGHTS.items()}
    if any(lacking.values()):
        raise AccessError(
            f"you lack rights in the namespace {api.namespace}, if there is one of that name",
            detail="\n".join(f"{kind}: {', '.join(v)}" for kind, v in lacking.items() if v),
            hint="another --namespace; or ask for the `admin` role there, and for RayClusters",
        )


def require_named(api: Api, secrets: Sequence[str], account: str, mounts: Sequence[Mount]) -> None:
    wanted = [("secrets", name) for name in secrets]
    wanted += [("serviceaccounts", account)] * bool(account)
    wanted += [(_KINDS[m.source.split(":")[0]], m.source.split(":")[1]) for m in mounts]
    for kind, name in wanted:
        if not api.get(kind, name):
            raise RequestError(f"{api.namespace} has no {kind[:-1]} {name}")


def holds_storage_keys(api: Api, secrets: Sequence[str]) -> bool:
    held = {key for name in secrets for key in (api.get("secrets", name) or {}).get("data", {})}
    return bool(held & {"AWS_ACCESS_KEY_ID", "MINIO_ACCESS_KEY"})


def default_queue(api: Api) -> str:
    for queue in api.peek("localqueues"):
        if queue["metadata"].get("annotations", {}).get("kueue.x-k8s.io/default-queue") == "true":
            log.info("Using the namespace's default queue, %s", queue["metadata"]["name"])
            return str(queue["metadata"]["name"])
    return ""


def take_name(api: Api, name: str) -> None:
    """Clears away our own ended cluster of this name. Its logs are kept on this machine."""
    _require_free_name(api, name)
    for earlier in records_in(api, name):
        if earlier.kube.owner == api.user:
            earlier.dispose()


def _require_free_name(api: Api, name: str) -> None:
    earlier = records_in(api, name)
    for status in map(reconcile, earlier):
        if not status.ending:
            raise ClusterError(
                f"there is a cluster named {name} already ({status.state})",
                hint=f"another --name, or launcher down {name}",
            )
    if api.get("rayclusters", name) and not any(record.ray_cluster() for record in earlier):
        raise ClusterError(
            f"{api.namespace} has a RayCluster named {name} already, which launcher did not make",
            hint="another --name; `launcher submit --address` can send it a job",
        )
