"""The PVC of a cluster's own, which holds its results unless the user has mounted one."""

from __future__ import annotations

from launcher.backends.kuberay import manifests
from launcher.backends.kuberay.api import Api, Object
from launcher.config.options import Options
from launcher.config.plan import Plan
from launcher.errors import AccessError, RequestError, TransientError
from launcher.util.units import GIB

_DEFAULT_SIZE = 20 * GIB
WITHOUT_CLAIM = "results of more than 900K are kept only if `up`, `wait` or `down` sees the end"
FIX = "--mount pvc:NAME:/PATH"


def wanted_size(options: Options, plan: Plan) -> int:
    """Returns the size of the claim in bytes, or 0 if the cluster needs or wants none."""
    if manifests.writable_pvcs(plan):
        return 0
    return _DEFAULT_SIZE if options.results_bytes is None else options.results_bytes


def obstacle(api: Api, claim: Object) -> str:
    """Returns why the namespace would give the cluster no volume, or "" if it would."""
    try:
        accepted = api.create(claim, dryRun="All")
    except TransientError:
        raise
    except (AccessError, RequestError) as error:
        return error.detail or error.message
    # The server fills in the default class, which a user may not be allowed to look up.
    has_class = accepted and accepted["spec"].get("storageClassName")
    return "" if has_class else f"{api.login.server} has no default storage class"


def obstacle_in(head: Object) -> str:
    """Returns why a head with this pod spec cannot be given the fsGroup that opens a new volume."""
    if "fsGroup" in head.get("securityContext", {}):
        return ""
    for volume in head.get("volumes", []):
        pvc = volume.get("persistentVolumeClaim")
        if pvc and not pvc.get("readOnly"):
            return f"it would need an fsGroup, which would change the files on {pvc['claimName']}"
    return ""
