"""The way to a cluster's head, on any backend."""

from __future__ import annotations

from launcher.backends.registry import get_backend
from launcher.state.head_client import Route
from launcher.state.store import ClusterStore


def route_to_head(store: ClusterStore) -> Route:
    """Raises ClusterError if the head has not started."""
    latest = store.latest()[0] if store.plan.max_restarts else store
    return latest.head_route(get_backend(store.plan.backend).caps.ssh_job_variable)
