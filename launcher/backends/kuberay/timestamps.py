"""What the times on Kubernetes' objects tell."""

from __future__ import annotations

import time
from datetime import datetime

from launcher.backends.kuberay.api import Object

_STRANDED_SECONDS = 60  # after the end of a pod's grace period


def age(timestamp: str) -> float:
    """Returns the seconds since a time that the server has written."""
    return time.time() - datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def stranded(pods: list[Object]) -> list[str]:
    """Returns the names of the pods that are stuck terminating, as on a dead node.

    Such a pod stays until it is deleted by force, and KubeRay does not replace it before.
    """
    deleted = [pod["metadata"] for pod in pods if "deletionTimestamp" in pod["metadata"]]
    return [each["name"] for each in deleted if age(each["deletionTimestamp"]) > _STRANDED_SECONDS]
