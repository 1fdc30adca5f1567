"""A short-lived pod that has mounted a cluster's volume, since only a pod can reach a PVC."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from launcher.backends.kuberay import manifests
from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.pod_reasons import FIX_FOLLOWS, last_warning, pod_reason
from launcher.config.plan import Plan
from launcher.errors import ClusterError
from launcher.node.protocol.constants import LOOPBACK
from launcher.node.protocol.pod_layout import PORTS
from launcher.state.head_client import HeadShell, Route
from launcher.util.progress import log
from launcher.util.retry import backoff, polling


@contextmanager
def volume_shell(
    api: Api, plan: Plan, patch: Object, writes: bool = False, claim: Object | None = None
) -> Iterator[HeadShell]:
    """Gives a shell in such a pod, which reads the results or `writes` files before a start.

    A `claim` is created for it, and goes with the pod unless the block succeeds.
    """
    from launcher.staging import node_bundle  # imported late, since `status` has no use for it

    volume = replace(manifests.results_volume(plan), read_only=not writes)
    name = f"launcher-{'send' if writes else 'pull'}-{secrets.token_hex(4)}"
    key = secrets.token_hex(32)
    files = {"agent.pyz": node_bundle.agent(), "key": key.encode()}
    job, secret = manifests.reader(plan, name, volume, files, patch)
    log.info("Starting a pod to %s %s", "write to" if writes else "read", volume.source)
    try:
        owner = api.create(job) or api.get("jobs", name)
        assert owner
        for body in filter(None, [claim, secret]):
            api.create(manifests.owned_by(owner, body))
        yield HeadShell(_await_route(api, owner, key, plan.start_timeout, writes))
        if claim:
            release = {"metadata": {"ownerReferences": None}}
            api.patch("persistentvolumeclaims", claim["metadata"]["name"], release)
    finally:
        api.delete("jobs", name)


def _await_route(api: Api, job: Object, key: str, seconds: int, writes: bool) -> Route:
    reasons = [""]
    for _ in polling(backoff(0.2, 1.3, 2), seconds):
        pods = api.find("pods", labelSelector=f"job-name={job['metadata']['name']}")
        phase = pods[0]["status"].get("phase") if pods else ""
        if phase == "Running":
            route = _route_to(api, pods[0]["metadata"]["name"], key)
            with suppress(ClusterError):  # it may not listen yet
                route.open().close()
                return route
        reason = pod_reason(api, pods[0]) if pods else last_warning(api, job)
        if phase in ("Failed", "Succeeded"):
            reasons.append("it ended at once")
            break
        if reason not in reasons:
            reasons.append(reason)
            log.info("Waiting: %s", reason)
        if FIX_FOLLOWS in reason:
            break
    cause, _, fix = reasons[-1].partition(FIX_FOLLOWS)
    if writes:
        raise ClusterError(
            "the pod that writes to the volume has not started", detail=cause, hint=fix
        )
    detail = f"{cause}\nthe results are still on their volume".strip()
    raise ClusterError("the pod that reads the results has not started", detail=detail, hint=fix)


def _route_to(api: Api, pod: str, key: str) -> Route:
    port = {"addresses": [LOOPBACK], "port": PORTS.agent}
    return Route(f"the pod {pod}", port, key, [lambda _, port: api.forward(pod, port)])
