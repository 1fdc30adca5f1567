"""Turns each pod's report from pod_probe.py into findings. Every function here is pure."""

from __future__ import annotations

from launcher.diagnostics import node_checks
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.node_checks import Judge, Report, Wanted
from launcher.node.protocol.constants import WORKER_OVERHEAD, split_memory
from launcher.util.units import show_size

NETWORK_FIX = "a NetworkPolicy that lets a cluster's pods reach each other on every port"


def ramdisk(report: Report, wanted: Wanted) -> Finding:
    """Warns if /dev/shm is too small for an object store of the usual size."""
    base = report.bases("ramdisk")[0]
    memory = wanted.resources.memory
    store = split_memory(memory, 0, WORKER_OVERHEAD, base.free)[0]
    usual = split_memory(memory, 0, WORKER_OVERHEAD, memory)[0]
    if store < usual:
        seen = f"{base}, so the object store gets {show_size(store)} in place of {show_size(usual)}"
        return Finding("warning", seen, "a pod patch that mounts a larger emptyDir in memory there")
    return Finding("ok", str(base))


def disk(report: Report, wanted: Wanted) -> Finding:
    """Warns if /tmp has little room for spilled objects."""
    fix = "a pod patch that makes the volume `tmp` a larger one"
    return node_checks.room_to_spill(report.bases("disk")[0], wanted, fix)


def network(report: Report, wanted: Wanted) -> Finding:
    """Checks that the pod could fetch a Ray object from another pod."""
    if not (peer := report.value("peer")):
        return Finding("skipped", "there is no other pod to reach")
    if not report.has("fetched"):
        return Finding("failed", f"cannot fetch an object from {peer}", NETWORK_FIX)
    return Finding("ok", f"fetches an object from {peer}")


JUDGES: dict[str, Judge] = {
    judge.__name__: judge for judge in (ramdisk, disk, network, node_checks.limits, node_checks.gpu)
}
