"""Explains why a RayCluster's pods are not all running, from Kubernetes' conditions and events."""

from __future__ import annotations

import re
import time

from launcher.backends.base import JobState
from launcher.backends.kuberay import openshift_ai
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import NO_PYTHON, QUEUE_LABEL, ROLE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.backends.kuberay.timestamps import age
from launcher.state.model import AttemptState
from launcher.state.store import parse_json

FIX_FOLLOWS = "; try: "  # in a pending reason, which is one line
_OPERATOR_SECONDS = 15  # how long KubeRay may take to create pods before that is reported
_NORMAL_WAITING_REASONS = ("", "ContainerCreating", "PodInitializing")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
# Pending reasons that waiting will not resolve.
_UNSCHEDULABLE = (
    "violates PodSecurity|security context constraint|is invalid|InvalidImageName"
    f"|runAsNonRoot|{NO_PYTHON}"
)
_NO_API = "cannot use the Kubernetes API"  # for a restart, this is only an outage
# What a container runtime says of a pull that will fail again, each with its fix.
_PULL_FIXES = {
    r"x509|certificate": "a registry that the nodes trust; `pull_registry` in the profile can name "
    "its address inside the cluster",
    r"unauthorized|authentication required|denied|forbidden|authorization failed|no basic auth": (
        "check its name; for a private image: oc create secret docker-registry NAME "
        "--from-file=.dockerconfigjson=FILE, and oc secrets link default NAME --for=pull"
    ),
    r"no match(ing manifest)? for .*platform|no matching manifest|no image found in": (
        "an image for the nodes' architecture"
    ),
    r"manifest unknown|name unknown|: not found": "check the image's name and tag",
}
_PULL_SECONDS = 10  # in which OpenShift AI 2 may replace a head that lacks a pull secret
_WORKLOAD_OF_LABEL = "kueue.x-k8s.io/job-uid"  # on a Workload, the UID of what it stands for


def job_state(
    store: ConfigMapStore, record: AttemptState, cluster: Object, pods: list[Object]
) -> JobState:
    """Returns the state of a RayCluster. It counts as queued only while it is suspended."""
    if cluster["spec"].get("suspend"):
        return JobState("queued", _queue_reason(store, cluster))
    for condition in cluster.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message = condition.get("message", "")
            if quota := re.search(r"(exceeded|failed) quota: (.*)", message):
                return _pending(f"quota {quota[2]}")
            if openshift_ai.AWAITS_LOGIN in message:
                return _pending("OpenShift AI is setting up the cluster's login")
            return _pending(f"a pod was refused: {message}")
    pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    if pods:
        reason = next(filter(None, (_pod_reason(store, pod) for pod in pods)), "")
        reason = reason or openshift_ai.certificate_reason(store, cluster, pods)
        youngest = min(age(pod["metadata"]["creationTimestamp"]) for pod in pods)
        if reason.startswith("image pull") and FIX_FOLLOWS in reason:
            return _pending(reason, unschedulable=youngest > _PULL_SECONDS)
        if record.started:  # from here on, the head keeps the time
            return _pending(reason)
        never_had_api = _NO_API in reason and store.attempt.number == 1
        return _pending(reason, unschedulable=never_had_api or _is_head_late(store, pods))
    if age(cluster["metadata"]["creationTimestamp"]) < _OPERATOR_SECONDS:
        return _pending("")
    return _pending(
        openshift_ai.certificate_reason(store, cluster, pods)
        or _last_warning(store, cluster)
        or "KubeRay has made no pods; is its operator running?"
    )


def heads_in(pods: list[Object]) -> list[Object]:
    return [pod for pod in pods if pod["metadata"]["labels"][ROLE_LABEL] == "head"]


def workers_in(pods: list[Object]) -> list[Object]:
    return [pod for pod in pods if pod["metadata"]["labels"][ROLE_LABEL] == "worker"]


def _is_head_late(store: ConfigMapStore, pods: list[Object]) -> bool:
    """The timer's deadline allows for a long wait in Kueue, but admitted pods may hold GPUs."""
    waits = [age(head["metadata"]["creationTimestamp"]) for head in heads_in(pods)]
    if store.attempt.number > 1:  # the same pod may have served the attempts before
        mark = store.read_cached(store.cluster.attempt(store.attempt.number - 1).finished)[0]
        waits.append(time.time() - (parse_json(mark, float) or time.time()))
    return bool(heads_in(pods)) and min(waits) > store.plan.start_timeout


def _pending(reason: str, unschedulable: bool = False) -> JobState:
    return JobState(
        "running",
        pending_reason=reason,
        unschedulable=unschedulable or bool(re.search(_UNSCHEDULABLE, reason)),
    )


def _queue_reason(store: ConfigMapStore, cluster: Object) -> str:
    if not (queue := cluster["metadata"]["labels"].get(QUEUE_LABEL)):
        return "the RayCluster is suspended"
    selector = f"{_WORKLOAD_OF_LABEL}={cluster['metadata']['uid']}"
    workloads = store.api.find_if_allowed("workloads", labelSelector=selector)
    waiting = f"the Kueue queue {queue} has not admitted it"
    why = _why_not_admitted(workloads[0]) if workloads else ""
    return f"{waiting}: {why}" if why else waiting


def _why_not_admitted(workload: Object) -> str:
    """Returns Kueue's own words, or "". It reserves quota first, and then runs admission checks."""
    status = workload.get("status", {})
    messages = {
        (condition["type"], condition["status"]): str(condition.get("message", ""))
        for condition in status.get("conditions", [])
    }
    if ("QuotaReserved", "False") in messages:
        return messages["QuotaReserved", "False"]
    if ("Evicted", "True") in messages:  # it keeps its quota until its pods are gone
        return messages["Evicted", "True"]
    for check in status.get("admissionChecks", []):
        if check["state"] != "Ready":
            waiting = f"the admission check {check['name']} has not passed"
            return f"{waiting} ({check['message']})" if check.get("message") else waiting
    return messages.get(("Admitted", "False"), "")


def _pod_reason(store: ConfigMapStore, pod: Object) -> str:
    status = pod.get("status", {})
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"no node: {condition.get('message', '').partition(' preemption:')[0]}"
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        waiting = each.get("state", {}).get("waiting", {})
        reason = waiting.get("reason", "")
        message = waiting.get("message", "")
        if reason in _PULL_ERRORS:
            # While it backs off, only the events have the cause.
            return _pull_reason(
                _last_warning(store, pod, "Failed to pull") or f"{reason}: {message}"
            )
        if "runAsNonRoot" in message:
            patch = "a --pod-patch that gives the container `ray` a securityContext.runAsUser"
            return f"{message}{FIX_FOLLOWS}{patch}"
        last = each.get("lastState", {}).get("terminated")
        if last and "running" not in each.get("state", {}):
            return last.get("message") or (
                f"the container {each['name']} keeps ending, with code {last['exitCode']}; "
                f"see `kubectl logs {pod['metadata']['name']}`"
            )
        if reason not in _NORMAL_WAITING_REASONS:
            return f"{reason}: {message}"
        if reason == "ContainerCreating":
            return _last_warning(store, pod) or "a node is fetching the image and starting the pod"
    return ""


def _pull_reason(cause: str) -> str:
    said = re.sub(
        r"[^\s\"]*/[^\s\"]*", "", cause
    )  # without the image's name, which may hold any word
    fixes = (fix for pattern, fix in _PULL_FIXES.items() if re.search(pattern, said, re.I))
    fix = next(fixes, "")
    return f"image pull: {cause}{FIX_FOLLOWS}{fix}" if fix else f"image pull: {cause}"


def _last_warning(store: ConfigMapStore, about: Object, beginning: str = "") -> str:
    selector = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
    events = store.api.find_if_allowed("events", fieldSelector=selector)
    messages = [str(event.get("message", "")) for event in events]
    return next((text for text in reversed(messages) if text.startswith(beginning)), "")
