"""Tells the user how a cluster is getting on."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict

from launcher.node.constants import DRAINED
from launcher.state.model import Status
from launcher.util.progress import log
from launcher.util.units import counted

_NAMES_SHOWN = 6


class ProgressReporter:
    """Logs each change in a series of statuses once."""

    def __init__(self, known: Status | None = None) -> None:
        """What `known` shows is not reported."""
        self._logged: set[str] = set()
        self._has_reported_nodes = known is not None
        self._attempt = known.attempt if known else 1
        self._events = Counter(known.events if known else ())

    def report(self, status: Status) -> None:
        if status.attempt != self._attempt:
            self._attempt = status.attempt
            self._logged.clear()
            self._has_reported_nodes = False
        for event in (Counter(status.events) - self._events).elements():
            log.log(logging.INFO if event.endswith(DRAINED) else logging.WARNING, "%s", event)
        self._events |= Counter(status.events)

        if status.warned and status.state == "running":
            self._log_once("The walltime is near, and the command has been warned")
        if status.state == "queued" and status.reason:
            self._log_once(status.reason, prefix="Waiting in the queue: ")
        elif status.state in ("staging", "starting") and status.reason:
            self._log_once(status.reason, prefix="Waiting: ")
        elif status.state == "staging":
            nodes = counted(status.resources.nodes, "node")
            self._log_once(f"Staging {status.environment} to {nodes}")
        elif status.state == "starting":
            self._log_once("Starting Ray")
        if status.nodes and not self._has_reported_nodes:
            self._has_reported_nodes = True
            _report_nodes(status)

    def _log_once(self, line: str, prefix: str = "") -> None:
        if line not in self._logged:
            self._logged.add(line)
            log.info("%s%s", prefix, line)


def _report_nodes(status: Status) -> None:
    nodes_by_notice = defaultdict(list)
    for node in status.nodes:
        for notice in node.notices:
            nodes_by_notice[notice].append(node.name)
    for notice, names in nodes_by_notice.items():
        log.warning("%s: %s", _shortened(names), notice)
    if status.state == "running":
        names = [node.name for node in status.nodes]
        log.info("%s is ready on %s", status.name, _shortened(names))


def _shortened(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    others = len(names) - _NAMES_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown
