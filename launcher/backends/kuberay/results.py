"""Reads the results of a cluster whose pods have gone: from a ConfigMap, or from their volume."""

from __future__ import annotations

import io
import secrets
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


def unpack_results(archive: bytes) -> dict[str, bytes]:
    """Returns the files in the head's archive, by name."""
    files = {}
    if archive:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                path = Path(member.name)
                contents = tar.extractfile(member) if member.isfile() else None
                if contents and not path.is_absolute() and ".." not in path.parts:
                    files[member.name] = contents.read()
    return files


@contextmanager
def reader_shell(api: Api, plan: Plan, patch: Object) -> Iterator[HeadShell]:
    """Gives a shell in a new pod that has mounted the results, since only a pod can read a PVC."""
    from launcher.staging import node_bundle  # imported late, since `status` has no use for it

    volume = manifests.results_volume(plan)
    name = f"launcher-pull-{secrets.token_hex(4)}"
    key = secrets.token_hex(32)
    files = {"agent.pyz": node_bundle.agent(), "key": key.encode()}
    job, secret = manifests.reader(plan, name, volume, files, patch)
    log.info("Starting a pod to read %s", volume.source)
    try:
        owner = api.create(job) or api.get("jobs", name)
        assert owner
        api.create(manifests.owned_by(owner, secret))
        yield HeadShell(_await_route(api, owner, key, plan.start_timeout))
    finally:
        api.delete("jobs", name)


def _await_route(api: Api, job: Object, key: str, seconds: int) -> Route:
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
    detail = f"{cause}\nthe results are still on their volume".strip()
    raise ClusterError("the pod that reads the results has not started", detail=detail, hint=fix)


def _route_to(api: Api, pod: str, key: str) -> Route:
    port = {"addresses": [LOOPBACK], "port": PORTS.agent}
    return Route(f"the pod {pod}", port, key, [lambda _, port: api.forward(pod, port)])
