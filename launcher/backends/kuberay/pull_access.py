"""Helps pods to pull their image, and says what to do when they cannot."""

from __future__ import annotations

import base64
from urllib.parse import urlsplit

from launcher.backends.kuberay.api import Api, Object
from launcher.errors import ArtifactError
from launcher.oci import pull
from launcher.oci.reference import Reference
from launcher.util.progress import log

_INTERNAL_ROUTE = "default-route-openshift-image-registry."
_INTERNAL_SERVICE = "image-registry.openshift-image-registry.svc:5000"


def address_for_pods(registry: str, server: str) -> str:
    """Swaps the route of OpenShift's own registry for its Service, whose certificate nodes trust.

    The route of another cluster's registry stays. `server` is the API's URL, if that is known.
    """
    api_host = urlsplit(server).hostname or ""
    is_elsewhere = api_host.startswith("api.") and not registry.endswith(api_host[len("api.") :])
    is_internal = registry.startswith(_INTERNAL_ROUTE) and not is_elsewhere
    return _INTERNAL_SERVICE if is_internal else registry


def pull_secrets_of(api: Api, account: str) -> list[str]:
    """Returns an account's pull secrets. OpenShift AI runs the head as another account."""
    path = api.path("serviceaccounts", account or "default")
    found = api.call("GET", path, absent=(403, 404)) or {}
    return [secret["name"] for secret in found.get("imagePullSecrets") or ()]


def warn_if_private(api: Api, image: Reference, cluster: Object) -> None:
    """Warns if an image that this user can pull needs a login that the pods do not seem to have."""
    secrets = cluster["spec"]["headGroupSpec"]["template"]["spec"].get("imagePullSecrets", [])
    if any(_mentions(api, secret.get("name", ""), image.registry) for secret in secrets):
        return
    try:
        pull.digest_of(image, anonymous=True)
    except ArtifactError:
        log.warning(
            "%s needs a login, and the pods have no pull secret for it\n"
            "  try: unless the nodes have one, make the repository public; or link a pull secret "
            "to the account: oc secrets link default NAME --for=pull",
            image.name,
        )


def _mentions(api: Api, secret: str, registry: str) -> bool:
    values = (api.get("secrets", secret) or {}).get("data", {}).values()
    return any(registry.encode() in base64.b64decode(value) for value in values)
