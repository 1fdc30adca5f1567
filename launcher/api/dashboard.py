"""Connects to a Ray dashboard, which listens only on the loopback address of a compute node."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

from launcher.backends.base import NodeShell
from launcher.backends.registry import get_backend
from launcher.errors import ClusterError, ConfigError, LauncherError
from launcher.hosts.remote import RELAY
from launcher.jobs.dashboard_proxy import Tunnel
from launcher.lifecycle.head import route_to_head
from launcher.lifecycle.request import resolve_request
from launcher.state.head_client import Route, relay
from launcher.state.store import ClusterStore
from launcher.util import paths


def open_tunnel(store: ClusterStore, port: int) -> Tunnel:
    """Opens a tunnel to a cluster's dashboard, using the site's public route if one works."""
    endpoint = get_backend(store.plan.backend).public_dashboard(store)
    if endpoint:
        url = urlsplit(endpoint.url)
        headers = {**endpoint.headers, "Host": url.netloc}
        with suppress(OSError):  # the route may be reachable only through HTTPS_PROXY
            endpoint.dial().close()
            return Tunnel(endpoint.dial, store.secrets().token, port, headers, url.path)
    return tunnel_through_head(store, route_to_head(store), port)


def job_dashboard(
    job: str, *, site: str | Path | None = None, ssh: str | bool | None = None, port: int = 0
) -> Tunnel:
    """Opens a tunnel to the dashboard of a plain `ray.init()` in a batch job of yours.

    Args:
        job: The scheduler's id for the job. Ray must run on its first node.
        site: The name of a site, or the path to its profile. Default: from the settings.
        ssh: The login host to go through, or False if this machine is one of the site's.
        port: The port to listen on here. Default: a free one.

    Returns:
        The tunnel. Close it, or use it in a `with` block.

    Raises:
        ConfigError: `job` is not a job id, or the site has no batch scheduler.
        ClusterError: The job's node cannot be reached, or runs no dashboard.
    """
    request = resolve_request(site, ssh=ssh)
    if not re.fullmatch(r"\d+(_\d+|(\.[\w.-]+)?)", job, re.ASCII):
        raise ConfigError(f"{job!r} is not a job's id")
    hooks = request.caps.hooks
    if not hooks:
        raise ConfigError(f"the site {request.site.name} has no jobs", hint="add --site")
    script = hooks.read_text() + paths.shell_code("site/find-dashboard.sh")
    problems = []
    for shell in get_backend(request.site.backend).shells_in_job(request, job):
        try:
            remote_port, *token = _find_dashboard(shell, script, job)
        except (OSError, LauncherError) as error:
            problems.append(str(error))
            continue
        if remote_port == "none":
            hint = "call ray.init() there first; its dashboard needs ray[default]"
            raise ClusterError(f"job {job} runs no Ray dashboard on its first node", hint=hint)
        dial = partial(shell, RELAY, "127.0.0.1", remote_port)
        return Tunnel(dial, "".join(token) if _requires_token(dial) else "", port)
    raise ClusterError(
        f"cannot get into job {job}",
        detail="\n".join(problems),
        hint="where ssh to the nodes is barred, activate the environment with `launcher stage`",
    )


def tunnel_through_head(store: ClusterStore, route: Route, port: int) -> Tunnel:
    dial = partial(relay, route, "dashboard")
    if not route.has_worked:
        dial().close()  # report a failure now, rather than in the browser
    return Tunnel(dial, store.secrets().token if store.plan.auth else "", port)


def _requires_token(dial: Callable[[], socket.socket]) -> bool:
    """Asks the dashboard whether it uses token authentication.

    A token file may be left over from another Ray, and a Ray without authentication rejects it.
    """
    with closing(dial()) as dashboard, HTTPResponse(dashboard) as answer:
        dashboard.settimeout(60)
        dashboard.sendall(b"GET /api/authentication_mode HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        try:
            answer.begin()
        except (HTTPException, OSError) as error:
            raise ClusterError("the job's dashboard does not answer", detail=str(error)) from None
        return b'"token"' in answer.read()


def _find_dashboard(shell: NodeShell, script: str, job: str) -> list[str]:
    """Returns the dashboard's port and its token if it has one, or ["none"] for no dashboard."""
    with closing(shell(script, job)) as connection, connection.makefile(errors="replace") as lines:
        connection.settimeout(60)
        for line in lines:
            if line.startswith("dashboard "):
                return line.split()[1:]
    raise ConnectionError("nothing could be started on its node")
