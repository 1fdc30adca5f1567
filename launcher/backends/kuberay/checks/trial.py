"""Runs a short-lived cluster for `doctor --deep`, the only way to test that the operator works."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from launcher.backends.kuberay.checks.pod_checks import NETWORK_FIX
from launcher.backends.kuberay.pod_reasons import FIX_FOLLOWS
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.build.lock.lockfile import CUDA_PACKAGES
from launcher.diagnostics import node_checks
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.context import CheckContext
from launcher.diagnostics.environment import Environment
from launcher.diagnostics.node_checks import Judge, Report, Wanted
from launcher.diagnostics.trial import probe_cluster, probe_report
from launcher.state.model import Status
from launcher.util import paths
from launcher.util.progress import log

_JOIN_SECONDS = 120
_IMAGE_FIX = "an --image with bash, Python and ray[default], and no patch of its command"
_NODES_FIX = "a pod patch that selects other nodes"
# Pending reasons that fail the check at once, with their fixes; `up` would keep waiting on them.
# For any other reason, such as a queue, a quota or a busy node, the check waits too.
_FAULTS = {
    r"operator running": "ask the administrators whether KubeRay's operator watches this namespace",
    r"^image pull": "check the image's name; a private one needs `imagePullSecrets` in a pod patch",
    r"unsatisfied condition: cuda": "an older cuda-version, or nodes with a newer driver",
    r"keeps ending|Container\w*Error|OCI runtime": _IMAGE_FIX,
}


class Trial:
    """A trial cluster, and the reports that its pods return."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.reports: list[Report] = []

    def run(self, image: str) -> Finding:
        """Starts the cluster from `image`, waits for its reports, and removes it."""
        context = self._context
        nodes_given = "nodes" in context.request.explicit_options
        cluster = probe_cluster(
            context,
            Path(__file__).with_name("pod_probe.py"),
            paths.shell_code("doctor/probe-notes.sh"),
            *CUDA_PACKAGES,
            image=image,
            nodes=context.plan.resources.nodes if nodes_given else 2,
            # The time counts from the head's start, when a worker may still be fetching the image.
            time=f"{context.plan.start_timeout + _JOIN_SECONDS}s",
        )
        with cluster as (store, statuses):
            assert isinstance(store, ConfigMapStore)
            self._plan = store.plan
            log.info("Made the RayCluster %s. Ctrl-C removes it", store.plan.name)
            return self._follow(store, statuses)

    def judge(self, judge: Judge) -> Finding:
        """Applies one node check to every pod's report."""
        if not self.reports:
            return Finding("skipped", "no pod was started")
        return node_checks.judge_all(judge, self.reports, self._wanted)

    def _follow(self, store: ConfigMapStore, statuses: Iterator[Status]) -> Finding:
        deadline = float("inf")
        for status in statuses:
            for pattern, fix in _FAULTS.items():
                if re.search(pattern, status.reason):
                    # Drop the advice to read the pod's logs, as the pod is about to be deleted.
                    reason = status.reason.partition("; see `kubectl")[0]
                    seen, _, own_fix = reason.partition(FIX_FOLLOWS)
                    return Finding("failed", seen, own_fix or fix)
            if status.state != "starting" or status.reason:
                deadline = float("inf")
            elif deadline == float("inf") and _all_pods_run(store):
                deadline = time.monotonic() + _JOIN_SECONDS
            elif time.monotonic() > deadline:
                seen = f"the pods have run for {_JOIN_SECONDS} s, and not all have joined the head"
                return Finding("failed", seen, NETWORK_FIX)
        return self._outcome(store, status)

    def _outcome(self, store: ConfigMapStore, status: Status) -> Finding:
        texts = probe_report(store, status, list[str], _IMAGE_FIX)
        found = [Report.parse(text) for text in texts]
        self._head = found[0].node
        self.reports = [report for report in found if report.has("end")]
        if silent := [report.node for report in found if not report.has("end")]:
            return Finding("failed", f"no task ran on {', '.join(silent)}", NETWORK_FIX)
        return Finding("ok", f"Ray ran on {', '.join(report.node for report in found)}")

    def _wanted(self, report: Report) -> Wanted:
        asked = self._plan.resources
        if report.node == self._head:
            head = asked.head_group.shape
            asked = replace(asked, cpus=head.cpus, gpus=head.gpus, memory=head.memory)
        environment = Environment("the image", "oci", "", report.value("cuda") or None)
        return Wanted(self._context.site, asked, environment, other_nodes=_NODES_FIX)


def _all_pods_run(store: ConfigMapStore) -> bool:
    """Returns whether every pod has a running container, and so has pulled the image.

    Init containers count, because a worker waits for the head in one.
    """

    def runs(status: dict[str, list[dict[str, dict[str, object]]]]) -> bool:
        found = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
        return any("running" in each.get("state", {}) for each in found)

    return sum(runs(pod["status"]) for pod in store.pods()) >= store.plan.resources.nodes
