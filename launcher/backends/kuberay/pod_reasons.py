"""Explains why one pod is not running, from its status and its events."""

from __future__ import annotations

import re

from launcher.backends.kuberay.api import Api, Object

FIX_FOLLOWS = "; try: "  # in a pending reason, which is one line
_NORMAL_WAITING_REASONS = ("", "ContainerCreating", "PodInitializing")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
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


def pod_reason(api: Api, pod: Object) -> str:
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
            return _pull_reason(last_warning(api, pod, "Failed to pull") or f"{reason}: {message}")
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
            return last_warning(api, pod) or "a node is fetching the image and starting the pod"
    return ""


def _pull_reason(cause: str) -> str:
    said = re.sub(
        r"[^\s\"]*/[^\s\"]*", "", cause
    )  # without the image's name, which may hold any word
    fixes = (fix for pattern, fix in _PULL_FIXES.items() if re.search(pattern, said, re.I))
    fix = next(fixes, "")
    return f"image pull: {cause}{FIX_FOLLOWS}{fix}" if fix else f"image pull: {cause}"


def last_warning(api: Api, about: Object, beginning: str = "") -> str:
    selector = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
    events = api.find_if_allowed("events", fieldSelector=selector)
    messages = [str(event.get("message", "")) for event in events]
    return next((text for text in reversed(messages) if text.startswith(beginning)), "")
