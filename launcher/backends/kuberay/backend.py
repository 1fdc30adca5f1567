"""A cluster as a RayCluster of the KubeRay operator."""

from __future__ import annotations

import time

from msgspec.structs import replace

from launcher.backends.base import JobState, refuse_options
from launcher.backends.fitting import fit
from launcher.backends.kuberay import manifests, pod_status, replicas
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.config.plan import Resources, Share
from launcher.config.request import Request
from launcher.errors import AccessError, RequestError, TransientError
from launcher.node.constants import RAY_NEEDS
from launcher.state.folder_store import Allocation
from launcher.util.units import parse_size, show_size

QUEUED = False
_TOKEN_SECONDS = 60


def size(request: Request, dry_run: bool) -> Resources:
    refuse_options(request, "on Kubernetes", "account", "format")
    asked, options = replace(fit(request), account=""), request.options
    each = Share(asked.cpus, asked.gpus, asked.memory)
    head = Share(
        cpus=options.head_cpus or asked.cpus,
        gpus=asked.gpus if options.head_gpus is None else options.head_gpus,
        memory=parse_size(str(options.head_memory)) if options.head_memory else asked.memory,
    )
    if options.head_memory and head.memory < RAY_NEEDS:
        raise RequestError(
            f"Ray's head cannot start in {show_size(head.memory)}",
            hint=f"--head-memory {show_size(RAY_NEEDS)} or more",
        )
    return asked if head == each else replace(asked, head=head)


def submit(record: ConfigMapStore) -> Allocation:
    timer, *supports, cluster = record.unsent
    try:
        owner = _create(record, timer)
        for body in supports:
            _create(record, manifests.owned_by(owner, body))
        _await_token(record)
        _create(record, manifests.owned_by(owner, cluster))
    except TransientError:
        raise
    except AccessError as error:  # a plain no, so there is no cluster
        raise RequestError(error.message, detail=error.detail, hint=error.hint) from None
    return Allocation(f"{record.kube.namespace}/{record.plan.name}")


def ask(record: ConfigMapStore) -> JobState:
    signs = record.read_state()
    if cluster := record.ray_cluster():
        if signs.started and not signs.finished and pod_status.head_is_stranded(record):
            record.api.delete("jobs", record.kube.stem)  # as the head would have
            return JobState("ended", "the head's node does not answer")
        if signs.members and not signs.outcome:
            replicas.remove_drained(record, cluster, signs.members)
        return JobState("running") if signs.ready else pod_status.job_of(record, cluster)
    if signs.finished:
        return JobState("ended")
    if not signs.outcome and record.pods():
        return JobState("running")  # the head is still writing its last word
    why = "its RayCluster was deleted, or its time ran out"
    return JobState("ended", why if signs.allocation else "")


def cancel(record: ConfigMapStore, force: bool = False) -> None:
    """The timer stays for now, or the head would lose the right to save its logs."""
    if record.ray_cluster():
        record.api.delete("rayclusters", record.plan.name)
    deadline = time.monotonic() + 40
    while not record.read_state().finished and record.pods() and time.monotonic() < deadline:
        time.sleep(0.3)
    record.api.delete("jobs", record.kube.stem)


def _create(record: ConfigMapStore, body: Object) -> Object:
    """An object with our id that is there already is from a call whose answer was lost."""
    kind, name = f"{body['kind'].lower()}s", body["metadata"]["name"]
    made = record.api.create(body) or record.api.get(kind, name)
    if not made or made["metadata"].get("labels", {}).get(manifests.STEM_LABEL) != record.kube.stem:
        hint = "another --name"
        raise RequestError(
            f"{record.kube.namespace} has a {body['kind']} {name} already", hint=hint
        )
    return made


def _await_token(record: ConfigMapStore) -> None:
    """A pod that started before the token is there would not see it for a minute."""
    deadline = time.monotonic() + _TOKEN_SECONDS
    while not (record.api.get("secrets", f"{record.kube.stem}-api") or {}).get("data"):
        if time.monotonic() > deadline:
            raise RequestError(f"{record.kube.server} issues no token for a service account")
        time.sleep(0.1)
