"""`jobs_at`: Ray's Jobs API on a dashboard that launcher did not start."""

from __future__ import annotations

from pathlib import Path

from launcher.backends.registry import kubernetes_login_token
from launcher.jobs.address import endpoint_at
from launcher.jobs.client import JobCluster, Jobs
from launcher.lifecycle.request import secret_files_in_settings


def jobs_at(
    address: str,
    *,
    oc_token: bool = False,
    token_file: str | Path | None = None,
    ray_token_file: str | Path | None = None,
    ca_file: str | Path | None = None,
) -> Jobs:
    """Connects to the Jobs API of any Ray dashboard.

    Args:
        address: The dashboard's URL, such as http://127.0.0.1:8265.
        oc_token: Whether to send the token of your `oc login` to the proxy before the dashboard.
        token_file: A file with a bearer token for that proxy. Default: the token in the
            environment variable LAUNCHER_BEARER_TOKEN.
        ray_token_file: A file with Ray's own token. Default: the token in the environment
            variable RAY_AUTH_TOKEN.
        ca_file: The certificate of a private CA to trust.

    Returns:
        A connected client. Close it, or use it in a `with` block.

    Raises:
        ConfigError: The address or a token is not valid.
        AccessError: The dashboard cannot be reached, or refuses the tokens.
    """
    login_token = kubernetes_login_token if oc_token else None
    endpoint = endpoint_at(address, login_token, token_file, ray_token_file, ca_file)
    endpoint.connect()
    endpoint.close()  # it connects again if it is used
    return Jobs(lambda: endpoint, _AnyCluster())


class _AnyCluster(JobCluster):
    def left_out(self) -> list[Path]:
        return secret_files_in_settings()
