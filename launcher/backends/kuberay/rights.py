"""The permissions that `up` needs, and what an admin can set up for users who lack some."""

from __future__ import annotations

from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.manifests import SHARED_ACCOUNT
from launcher.errors import AccessError

_ALWAYS = {
    "rayclusters": ("create", "get", "delete"),
    "configmaps": ("create", "get", "list", "patch", "delete"),
    "secrets": ("create", "get"),
    "jobs": ("create", "get", "patch", "delete"),
    "pods": ("list",),
    "pods/portforward": ("get",),
}
# With these, each cluster's head gets an account that can touch nothing but that cluster.
_FOR_OWN_ACCOUNT = ("serviceaccounts", "roles", "rolebindings")


def require_rights(api: Api, autoscales: bool = False) -> bool:
    """Raises AccessError if RBAC forbids what `up` does.

    Returns whether the head must use the namespace's shared account.
    """
    missing = []
    # Nobody can give the head a right that they lack themselves.
    needed = _ALWAYS | ({"rayclusters": (*_ALWAYS["rayclusters"], "patch")} if autoscales else {})
    for kind, verbs in needed.items():
        denied = [verb for verb in verbs if not api.is_allowed(verb, kind)]
        if denied:
            missing.append(f"{kind}: {', '.join(denied)}")
    if missing:
        raise AccessError(
            f"you lack rights in the namespace {api.namespace}, or it does not exist",
            detail="\n".join(missing),
            hint="another --namespace; or ask for the `edit` role there, and for RayClusters",
        )
    if all(api.is_allowed("create", kind) for kind in _FOR_OWN_ACCOUNT):
        return False
    if not api.get("serviceaccounts", SHARED_ACCOUNT):
        raise AccessError(
            f"you may not create Roles in {api.namespace}, and it has not been set up for that",
            hint=f"ask an admin of {api.namespace} to run this once: launcher setup --site "
            f"openshift --namespace {api.namespace} | oc apply -f -",
        )
    return True
