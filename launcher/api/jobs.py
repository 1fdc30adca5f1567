"""`jobs_at`: Ray's Jobs API on a dashboard that launcher did not start."""

from __future__ import annotations

from launcher.backends.registry import kubernetes_login_token
from launcher.jobs.address import File, endpoint_at
from launcher.jobs.client import Jobs


def jobs_at(
    address: str,
    *,
    oc_token: bool = False,
    token_file: File = None,
    ray_token_file: File = None,
    ca_file: File = None,
) -> Jobs:
    """The jobs of any Ray dashboard. The options are `launcher submit`'s."""
    login_token = kubernetes_login_token if oc_token else None
    endpoint = endpoint_at(address, login_token, token_file, ray_token_file, ca_file)
    endpoint.connect()
    return Jobs(endpoint)
