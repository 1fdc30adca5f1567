"""The short cluster of --deep on Kubernetes. Only a real one shows that the operator works."""

from __future__ import annotations

import io
import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from launcher.backends.kuberay.checks.pod_checks import NETWORK_FIX
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.build.lock.lockfile import CUDA_PACKAGES
from launcher.diagnostics import node_checks
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.context import CheckContext
from launcher.diagnostics.environment import Environment
from launcher.diagnostics.node_checks import Judge, Report, Wanted
from launcher.staging.draft import Draft
from launcher.state.logs import LogTail
from launcher.state.model import Status
from launcher.util import paths
from launcher.util.progress import log

_JOIN_SECONDS = 120
_OTHER_IMAGE = "an --image that launcher built or one on top of that, and no patch of its command"
_OTHER_NODES = "a pod patch that selects other nodes"
# `up` waits for somebody to mend these. A queue, a quota or a busy node is waited for here too.
_FAULTS = {
    r"operator running": "ask the administrators whether KubeRay's operator watches this namespace",
    r"^image pull": "check the image's name; a private one needs `imagePullSecrets` in a pod patch",
    r"unsatisfied condition: cuda": "an older cuda-version, or nodes with a newer driver",
    r"keeps ending|Container\w*Error|OCI runtime": _OTHER_IMAGE,
}


class Trial:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.reports: list[Report] = []

    def run(self, image: str) -> Finding:
        with self._context.trial_cluster(self._draft(image)) as (store, statuses):
            assert isinstance(store, ConfigMapStore)
            self._plan = store.plan
            log.info("Made the RayCluster %s. Ctrl-C removes it", store.plan.name)
            return self._follow(store, statuses)

    def judge(self, judge: Judge) -> Finding:
        if not self.reports:
            return Finding("skipped", "no pod was started")
        return node_checks.judge_all(judge, self.reports, self._wanted)

    def _draft(self, image: str) -> Draft:
        context = self._context
        program = Path(__file__).with_name("pod_probe.py").read_text()
        notes = (paths.shipped("scripts") / "probe-notes.sh").read_text()
        return context.draft_with(
            name=f"doctor-{secrets.token_hex(2)}",
            command=["python", "-c", program, notes, *CUDA_PACKAGES],
            image=image,
            nodes=context.plan.resources.nodes
            if "nodes" in context.request.explicit_options
            else 2,
            # The time counts from the head's start, when a worker may still be fetching the image.
            time=f"{context.plan.start_timeout + _JOIN_SECONDS}s",
            storage=None,
            max_restarts=None,
            warn_before=None,
        )

    def _follow(self, store: ConfigMapStore, statuses: Iterator[Status]) -> Finding:
        deadline = float("inf")
        for status in statuses:
            for sign, fix in _FAULTS.items():
                if re.search(sign, status.reason):
                    # The pod that it would send the user to is about to go.
                    return Finding("failed", status.reason.partition("; see `kubectl")[0], fix)
            if status.state != "starting" or status.reason:
                deadline = float("inf")
            elif deadline == float("inf") and _all_pods_run(store):
                deadline = time.monotonic() + _JOIN_SECONDS
            elif time.monotonic() > deadline:
                seen = f"the pods have run for {_JOIN_SECONDS} s, and not all have joined the head"
                return Finding("failed", seen, NETWORK_FIX)
        return self._outcome(store, status)

    def _outcome(self, store: ConfigMapStore, status: Status) -> Finding:
        if error := status.error():
            raise error
        found = []
        with suppress(ValueError):
            last = _saved(store, store.attempt.stdout).strip().rpartition("\n")[2]
            found = [Report.parse(text) for text in json.loads(last)]
        if not found:
            said = _saved(store, store.attempt.stderr).strip().rpartition("\n")[2]
            return Finding("failed", f"Ray started, and its driver failed: {said}", _OTHER_IMAGE)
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
        return Wanted(self._context.site, asked, environment, other_nodes=_OTHER_NODES)


def _all_pods_run(store: ConfigMapStore) -> bool:
    """A worker waits for its head in an init container, which has then fetched the image."""

    def runs(status: dict[str, list[dict[str, dict[str, object]]]]) -> bool:
        found = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
        return any("running" in each.get("state", {}) for each in found)

    return sum(runs(pod["status"]) for pod in store.pods()) >= store.plan.resources.nodes


def _saved(store: ConfigMapStore, file: Path) -> str:
    text = io.BytesIO()
    LogTail(store, file, text).copy_new_output()
    return text.getvalue().decode(errors="replace")
