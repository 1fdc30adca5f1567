"""The one module that knows which backends there are."""

from __future__ import annotations

from launcher.errors import AccessError


def kubernetes_login_token() -> str:
    """The bearer token of the user's `oc login`."""
    from launcher.backends.kuberay.login import LOG_IN, log_in

    login = log_in()
    if not login.token:
        raise AccessError(f"your login to {login.server} has no token", hint=LOG_IN)
    return login.token
