"""The ways to a dashboard that listens on a compute node's loopback address."""

from __future__ import annotations

import json
import re
import shlex
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from launcher.backends.pbs.scheduler import first_node as first_pbs_node
from launcher.backends.slurm.scheduler import first_node
from launcher.errors import ClusterError, ConfigError, LauncherError
from launcher.hosts import Host
from launcher.hosts.remote import RELAY, hand_over
from launcher.jobs.dashboard_proxy import Tunnel
from launcher.lifecycle.request import resolve_request
from launcher.sites import Site
from launcher.state.folder_store import FolderStore
from launcher.state.head_client import Route, node_over_ssh, relay
from launcher.util import paths

if TYPE_CHECKING:
    from launcher.jobs.client import Jobs
    from launcher.jobs.endpoint import Endpoint

# Starts bash code, with its arguments, on a job's first node.
OnNode = Callable[..., socket.socket]


def of_cluster(record: FolderStore, port: int) -> Tunnel:
    if endpoint := _public_way(record):
        place = urlsplit(endpoint.url)
        headers = {**endpoint.headers, "Host": place.netloc}
        with suppress(OSError):  # it may have answered only through HTTPS_PROXY
            endpoint.dial().close()
            return Tunnel(endpoint.dial, record.secrets["token"], port, headers, place.path)
    return _through_the_head(record, port)


def jobs_of(record: FolderStore, check_alive: Callable[[], None]) -> Jobs:
    from launcher.jobs.client import Jobs
    from launcher.jobs.endpoint import Endpoint

    offline = record.plan.offline
    if endpoint := _public_way(record):
        return Jobs(endpoint, offline=offline, check_alive=check_alive)
    tunnel = _through_the_head(record, 0)
    endpoint = Endpoint(tunnel.url, "", tunnel.token, peer=record.plan.name)
    endpoint.connect()
    return Jobs(endpoint, offline=offline, check_alive=check_alive, on_close=tunnel.close)


def _public_way(record: FolderStore) -> Endpoint | None:
    if not record.plan.kube:
        return None
    from launcher.backends.kuberay.routes import working_route
    from launcher.backends.kuberay.store import ConfigMapStore

    return working_route(cast(ConfigMapStore, record))


def _through_the_head(record: FolderStore, port: int) -> Tunnel:
    dial = partial(relay, Route.to_head(record), "dashboard")
    dial().close()
    return Tunnel(dial, record.secrets["token"] if record.plan.auth else "", port)


def job_dashboard(
    job: str, *, site: str | Path | None = None, ssh: str | bool | None = None, port: int = 0
) -> Tunnel:
    """A tunnel to the dashboard of a plain `ray.init()`, on the first node of a job of yours."""
    request = resolve_request(site, ssh=ssh)
    if not re.fullmatch(r"\d+(_\d+|(\.[\w.-]+)?)", job, re.ASCII):
        raise ConfigError(f"{job!r} is not a job's id")
    if not request.site.submitter:
        raise ConfigError(f"the site {request.site.name} has no jobs", hint="add --site")
    problems = []
    for way in _ways_in(request.site, request.host, job):
        try:
            found = _find(way, job)
        except (OSError, LauncherError) as error:
            problems.append(str(error))
            continue
        if found[0] == "none":
            hint = "call ray.init() there first; its dashboard needs ray[default]"
            raise ClusterError(f"job {job} runs no Ray dashboard on its first node", hint=hint)
        dial = partial(way, RELAY, "127.0.0.1", found[0])
        return Tunnel(dial, "".join(found[1:]) if _wants_token(dial) else "", port)
    raise ClusterError(
        f"cannot get into job {job}",
        detail="\n".join(problems),
        hint="where ssh to the nodes is barred, activate the environment with `launcher stage`",
    )


def _ways_in(site: Site, host: Host, job: str) -> Iterator[OnNode]:
    if site.backend == "slurm":
        node = first_node(host, job)
        step = [f"--jobid={job}", "--overlap", "--unbuffered", "-N1", "-n1", f"--nodelist={node}"]
        srun = shlex.join(["exec", "srun", *step, "--mpi=none", "bash", "--norc", "-c"])
        yield lambda script, *words: host.bash(f'{srun} "$1" bash "${{@:2}}"', script, *words)
    else:
        node, job = first_pbs_node(host, job)
        note = paths.home(host.environ) / f".local/state/launcher/jobs/{job.split('.')[0]}.json"
        if text := host.read(note)[0]:
            door = json.loads(text)
            route = Route(f"job {job}", door, door["key"], host.dials())
            yield lambda script, *words: hand_over(route.open().socket, script, words)
    yield node_over_ssh(host, node + site.node_domain, job).bash


def _wants_token(dial: Callable[[], socket.socket]) -> bool:
    """A token file may be left from another Ray, and a Ray with no token refuses any."""
    with closing(dial()) as dashboard, HTTPResponse(dashboard) as answer:
        dashboard.settimeout(60)
        dashboard.sendall(b"GET /api/authentication_mode HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        try:
            answer.begin()
        except (HTTPException, OSError) as error:
            raise ClusterError("the job's dashboard does not answer", detail=str(error)) from None
        return b'"token"' in answer.read()


def _find(way: OnNode, job: str) -> list[str]:
    script = (paths.shipped("scripts") / "find-dashboard.sh").read_text()
    with closing(way(script, job)) as shell, shell.makefile(errors="replace") as said:
        shell.settimeout(60)
        for line in said:
            if line.startswith("dashboard "):
                return line.split()[1:]
    raise ConnectionError("nothing could be started on its node")
