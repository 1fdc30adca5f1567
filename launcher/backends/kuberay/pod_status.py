"""Why a RayCluster's pods are not all running, in the words of whatever holds them up."""

from __future__ import annotations

import re
import time
from datetime import datetime

from launcher.backends.base import JobState
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import QUEUE_LABEL, ROLE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore

_OPERATOR_SECONDS = 15
_ON_ITS_WAY = ("", "ContainerCreating", "PodInitializing")
_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_UNSCHEDULABLE = r"violates PodSecurity|security context constraint|is invalid|InvalidImageName"
_UNSCHEDULABLE += "|cannot use the Kubernetes API"


def job_state(store: ConfigMapStore, cluster: Object) -> JobState:
    if cluster["spec"].get("suspend"):
        return JobState("queued", _queue_reason(store, cluster))
    for condition in cluster.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message = condition.get("message", "")
            if quota := re.search(r"(exceeded|failed) quota: (.*)", message):
                return _pending(f"quota {quota[2]}")
            return _pending(f"a pod was refused: {message}")
    if pods := store.pods():
        reason = next(filter(None, (_pod_reason(store, pod) for pod in pods)), "")
        # Kueue's long deadline still runs, though some pods may hold their GPUs by now.
        late = _age(pods[0]["metadata"]["creationTimestamp"]) > store.plan.start_timeout
        return _pending(reason, unschedulable=late and not store.read_state().started)
    if _age(cluster["metadata"]["creationTimestamp"]) < _OPERATOR_SECONDS:
        return _pending("")
    return _pending(
        _last_warning(store, cluster) or "KubeRay has made no pods; is its operator running?"
    )


def head_is_stranded(store: ConfigMapStore) -> bool:
    """Whether the head's pod is stuck terminating on a dead node, where KubeRay makes no other."""
    heads = [p["metadata"] for p in store.pods() if p["metadata"]["labels"][ROLE_LABEL] == "head"]
    return any(
        _age(each["deletionTimestamp"]) > 60 for each in heads if "deletionTimestamp" in each
    )


def _age(moment: str) -> float:
    return time.time() - datetime.fromisoformat(moment.replace("Z", "+00:00")).timestamp()


def _pending(reason: str, unschedulable: bool = False) -> JobState:
    return JobState(
        "running",
        pending_reason=reason,
        unschedulable=unschedulable or bool(re.search(_UNSCHEDULABLE, reason)),
    )


def _queue_reason(store: ConfigMapStore, cluster: Object) -> str:
    if not (queue := cluster["metadata"]["labels"].get(QUEUE_LABEL)):
        return "the RayCluster is suspended"
    selector = f"kueue.x-k8s.io/job-uid={cluster['metadata']['uid']}"
    message = [
        condition.get("message", "")
        for workload in store.api.find_if_allowed("workloads", labelSelector=selector)
        for condition in workload.get("status", {}).get("conditions", [])
        if condition["status"] == "False"
    ]
    return ": ".join([f"the Kueue queue {queue} has not admitted it", *message[:1]])


def _pod_reason(store: ConfigMapStore, pod: Object) -> str:
    status = pod.get("status", {})
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"no node: {condition.get('message', '').partition(' preemption:')[0]}"
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        waiting = each.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _PULLING:
            return f"image pull: {reason}: {message}"
        if last := each.get("lastState", {}).get("terminated"):
            return last.get("message") or (
                f"the container {each['name']} keeps ending, with code {last['exitCode']}; "
                f"see `kubectl logs {pod['metadata']['name']}`"
            )
        if reason not in _ON_ITS_WAY:
            return f"{reason}: {message}"
        if reason == "ContainerCreating":
            return _last_warning(store, pod) or "a node is fetching the image and starting the pod"
    return ""


def _last_warning(store: ConfigMapStore, about: Object) -> str:
    selector = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
    events = store.api.find_if_allowed("events", fieldSelector=selector)
    return str(events[-1].get("message", "")) if events else ""
