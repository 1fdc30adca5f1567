"""Why a RayCluster's pods are not all running, in the words of whatever holds them up."""

from __future__ import annotations

import re
import time
from datetime import datetime

from launcher.backends.base import JobState
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.manifests import QUEUE_LABEL
from launcher.backends.kuberay.store import ConfigMapStore

_OPERATOR_SECONDS = 15
_ROLE = "ray.io/node-type"
_ON_ITS_WAY = ("", "ContainerCreating", "PodInitializing")
_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_NEVER = r"violates PodSecurity|security context constraint|is invalid|InvalidImageName"
_NEVER += "|cannot use the Kubernetes API"


def job_of(record: ConfigMapStore, cluster: Object) -> JobState:
    if cluster["spec"].get("suspend"):
        return JobState("queued", _in_queue(record, cluster))
    for condition in cluster.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            said = condition.get("message", "")
            if quota := re.search(r"(exceeded|failed) quota: (.*)", said):
                return _held(f"quota {quota[2]}")
            return _held(f"a pod was refused: {said}")
    if pods := record.pods():
        reason = next(filter(None, (_of_pod(record, pod) for pod in pods)), "")
        # Kueue's long deadline still runs, though some pods may hold their GPUs by now.
        late = _age(pods[0]["metadata"]["creationTimestamp"]) > record.plan.start_timeout
        return _held(reason, unschedulable=late and not record.read_state().started)
    if _age(cluster["metadata"]["creationTimestamp"]) < _OPERATOR_SECONDS:
        return _held("")
    return _held(_warning(record, cluster) or "KubeRay has made no pods; is its operator running?")


def head_is_stranded(record: ConfigMapStore) -> bool:
    """On a node that has died a pod never finishes ending, and KubeRay makes no other."""
    heads = [p["metadata"] for p in record.pods() if p["metadata"]["labels"][_ROLE] == "head"]
    return any(
        _age(each["deletionTimestamp"]) > 60 for each in heads if "deletionTimestamp" in each
    )


def _age(moment: str) -> float:
    return time.time() - datetime.fromisoformat(moment.replace("Z", "+00:00")).timestamp()


def _held(reason: str, unschedulable: bool = False) -> JobState:
    return JobState(
        "running",
        pending_reason=reason,
        unschedulable=unschedulable or bool(re.search(_NEVER, reason)),
    )


def _in_queue(record: ConfigMapStore, cluster: Object) -> str:
    if not (queue := cluster["metadata"]["labels"].get(QUEUE_LABEL)):
        return "the RayCluster is suspended"
    selector = f"kueue.x-k8s.io/job-uid={cluster['metadata']['uid']}"
    said = [
        condition.get("message", "")
        for workload in record.api.peek("workloads", labelSelector=selector)
        for condition in workload.get("status", {}).get("conditions", [])
        if condition["status"] == "False"
    ]
    return ": ".join([f"the Kueue queue {queue} has not admitted it", *said[:1]])


def _of_pod(record: ConfigMapStore, pod: Object) -> str:
    status = pod.get("status", {})
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"no node: {condition.get('message', '').partition(' preemption:')[0]}"
    for each in [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]:
        waiting = each.get("state", {}).get("waiting", {})
        reason, said = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _PULLING:
            return f"image pull: {reason}: {said}"
        if last := each.get("lastState", {}).get("terminated"):
            return last.get("message") or (
                f"the container {each['name']} keeps ending, with code {last['exitCode']}; "
                f"see `kubectl logs {pod['metadata']['name']}`"
            )
        if reason not in _ON_ITS_WAY:
            return f"{reason}: {said}"
        if reason == "ContainerCreating":
            return _warning(record, pod) or "a node is fetching the image and starting the pod"
    return ""


def _warning(record: ConfigMapStore, about: Object) -> str:
    selector = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
    events = record.api.peek("events", fieldSelector=selector)
    return str(events[-1].get("message", "")) if events else ""
