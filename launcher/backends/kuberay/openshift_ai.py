"""Explains the waits that OpenShift AI 3 adds to a RayCluster's start."""

from __future__ import annotations

import base64

from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import ROLE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.node.protocol.certificates import names_address

AWAITS_LOGIN = "waiting for AuthenticationReady"  # in a ReplicaFailure, though nothing has failed
_MUTUAL_TLS = "odh.ray.io/secure-trusted-network"


def certificate_reason(store: ConfigMapStore, cluster: Object, pods: list[Object]) -> str:
    """Says which certificate the cluster waits for, or returns "" if it waits for none."""
    if cluster["metadata"].get("annotations", {}).get(_MUTUAL_TLS) != "true":
        return ""
    certificates = {}
    for role in ("head", "worker"):
        secret = store.api.get("secrets", f"ray-{role}-secret-{store.plan.name}") or {}
        encoded = secret.get("data", {}).get("tls.crt")
        if not encoded:
            return "cert-manager has yet to issue the cluster's certificates"
        certificates[role] = base64.b64decode(encoded).decode(errors="replace")
    for pod in pods:
        address = pod.get("status", {}).get("podIP")
        certificate = certificates[pod["metadata"]["labels"][ROLE_LABEL]]
        if address and not names_address(certificate, address):
            return "OpenShift AI has yet to add the pods' addresses to their certificates"
    return ""
