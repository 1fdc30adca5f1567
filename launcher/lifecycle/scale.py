"""Grows and shrinks a running cluster. The newest nodes are the first to go."""

from __future__ import annotations

import time
from contextlib import closing
from typing import TYPE_CHECKING, Any, Protocol, cast

from launcher.backends.batch import growth
from launcher.backends.batch.growth import Members
from launcher.errors import ClusterError
from launcher.lifecycle.reconcile import describe
from launcher.lifecycle.watch import ProgressReporter, watch
from launcher.state.folder_store import FolderStore
from launcher.state.head_client import Route
from launcher.state.model import Status
from launcher.util.progress import log
from launcher.util.units import counted

if TYPE_CHECKING:
    pass

_RELEASE_SECONDS = 90


class Supply(Protocol):
    """Where a cluster's further nodes come from."""

    def pending(self, members: Members) -> int: ...

    def add(self, count: int, members: Members) -> None: ...

    def withdraw(self, count: int, members: Members) -> list[str]:
        """Gives up `count` pending nodes. Returns the ids that the head must turn away."""

    def pending_reason(self, members: Members) -> str:
        """Asks the platform why the pending nodes are not there yet."""

    def has_released(self, ids: list[str], members: Members) -> bool: ...


def scale(record: FolderStore, nodes: int, wait: bool, drain_seconds: int | None) -> None:
    supply, members = _supply(record), _members(record)
    growth.ask_after(record, members)
    staying = [node for node in members["nodes"][1:] if not node["draining"]]
    pending, leaving = supply.pending(members), []
    surplus = 1 + len(staying) + pending - nodes
    if surplus < 0:
        log.info("Adding %s to %s", counted(-surplus, "node"), record.plan.name)
        supply.add(-surplus, members)
    unwanted = supply.withdraw(min(surplus, pending), members) if surplus > 0 and pending else []
    if surplus > pending:
        leaving = staying[pending - surplus :]
        log.info("Draining %s", ", ".join(node["name"] for node in leaving))
    # A deadline is also for those that an earlier call left draining.
    ids = [node["id"] for node in members["nodes"] if node in leaving or node["draining"]]
    if ids or unwanted:
        _ask_head(record, ids + unwanted, drain_seconds)
    if wait:
        _await(record, supply, nodes, ids, patient=drain_seconds is not None)


def _await(
    record: FolderStore, supply: Supply, nodes: int, leaving: list[str], patient: bool
) -> None:
    before = describe(record, record.read_state())
    reporter, number, said = ProgressReporter(before), record.number, set[str]()
    due, pause, give_up = time.monotonic() + 2, 2.0, 0.0
    for status in watch(record):
        reporter.report(status)
        if status.state != "running" or record.number != number:
            if status.state == "unknown":
                continue
            raise ClusterError(
                f"{status.name} ended meanwhile", hint=f"launcher status {status.name}"
            )
        members = _members(record)
        draining = [node for node in members["nodes"] if node["id"] in leaving]
        if coming := supply.pending(members):
            if time.monotonic() > due:
                pause = min(pause * 1.6, 30)
                due, reason = time.monotonic() + pause, supply.pending_reason(members)
                if reason and reason not in said:
                    said.add(reason)
                    log.info("Waiting for %s: %s", counted(coming, "node"), reason)
        elif any(patient or node["holds"] in ("", "tasks") for node in draining):
            continue
        else:
            give_up = give_up or time.monotonic() + _RELEASE_SECONDS
            gone = [id for id in leaving if id not in [node["id"] for node in draining]]
            if supply.has_released(gone, members) or time.monotonic() > give_up:
                reporter.report(status := describe(record, record.read_state(), "running"))
                _conclude(status, nodes, [e for e in status.events if e not in before.events])
                return


def _conclude(status: Status, nodes: int, events: list[str]) -> None:
    for node in status.nodes:
        if node.draining:
            log.warning(
                "%s takes no new work, and leaves once the %s on it are gone\n"
                "  try: --drain-timeout, to end it regardless",
                *(node.name, node.holds or "tasks"),
            )
    if (count := sum(not node.draining for node in status.nodes)) < nodes:
        raise ClusterError(
            f"{status.name} goes on with {counted(count, 'node')}, not {nodes}",
            detail="\n".join(events or status.events[-3:]),
        )
    log.info("%s has %s", status.name, counted(count, "node"))


def _members(record: FolderStore) -> Members:
    signs = record.read_state()
    members = signs.members or signs.ready or {}
    if "left" not in members:
        hint = "start it again with this release"
        raise ClusterError(f"an earlier release started {record.plan.name}", hint=hint)
    members["nodes"][0].setdefault("draining", False)
    return members


def _ask_head(record: FolderStore, ids: list[str], seconds: int | None) -> None:
    """Returns once the record shows it too, so that the next call starts from the truth."""
    with closing(Route.to_head(record).open()) as link:
        try:
            link.send_message(do="drain", ids=ids, seconds=seconds)
            link.receive_message()
        except OSError:
            raise ClusterError(f"{record.plan.name} is stopping") from None
    deadline = time.monotonic() + 10
    while not set(ids) <= set(_members(record)["unwanted"]) and time.monotonic() < deadline:
        time.sleep(0.05 * record.host.pace)


def _supply(record: FolderStore) -> Supply:
    if record.plan.kube:
        from launcher.backends.kuberay.scaler import Pods

        return Pods(cast("Any", record))
    from launcher.backends.batch.scaler import Jobs

    return Jobs(record)
