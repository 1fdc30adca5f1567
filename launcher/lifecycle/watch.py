"""Follows a cluster closely through its files, and its scheduler only now and then."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from launcher.backends import JobState, get_backend
from launcher.errors import FAILURE_CODE, SchedulerError
from launcher.hosts import Host
from launcher.hosts.base import Gap
from launcher.lifecycle.reconcile import ask, reconcile
from launcher.node.attempt import Attempt, Outcome
from launcher.node.constants import DRAINED
from launcher.state.folder_store import FolderStore
from launcher.state.model import Status
from launcher.util.progress import log
from launcher.util.units import counted, show_size

_LONGEST_PAUSE = 30
_PIECE = 1 << 20


def watch(record: FolderStore) -> Iterator[Status]:
    """Yields the status again and again, up to and including the ending."""
    job = JobState("queued")
    due, pause, seen, silent = 0.0, 0.5, (False, False), False
    began = time.monotonic()
    number = record.number
    while True:
        signs = record.advance_to_latest_attempt()
        if record.number != number:  # the answer that we hold is about another job
            job, due, pause, number = JobState("queued"), 0.0, 0.5, record.number
        marks = (signs.outcome is not None, signs.finished)
        if marks != seen:  # the end is near, so the scheduler's answer is about to change
            due, pause, seen = time.monotonic() + (0 if signs.finished else 1), 0.5, marks
        if time.monotonic() >= due and not signs.ended:
            try:
                job, silent = ask(record), False
                if job.unschedulable:
                    _withdraw(record, job)
            except SchedulerError as error:
                if not silent:
                    log.warning("%s; still waiting\n  %s", error.message, error.detail)
                silent = True
            pause = min(pause * 1.6, _LONGEST_PAUSE if record.plan.queued else 2 * record.host.pace)
            due = time.monotonic() + pause
            signs = record.read_state()
            if signs.finished != marks[1]:
                continue  # it finished just now, so the answer that we hold is older than that
        status = reconcile(record, job, signs)
        yield status
        if status.ending:
            return
        eager = time.monotonic() - began < 60 or signs.outcome
        time.sleep((0.1 if eager else 0.5) * record.host.pace)


def _withdraw(record: FolderStore, job: JobState) -> None:
    message = f"can never run, so its job was withdrawn\n{job.pending_reason or job.reason}"
    record.claim(Outcome("refused", FAILURE_CODE, message=message))
    get_backend(record.plan.backend).cancel(record)


class ProgressReporter:
    """Says each change once."""

    def __init__(self, known: Status | None = None) -> None:
        """What `known` shows is no news."""
        self._said: set[str] = {"ready"} if known else set()
        self._attempt = known.attempt if known else 1
        self._events = Counter(known.events if known else ())

    def report(self, status: Status) -> None:
        nodes = counted(status.resources.nodes, "node")
        if status.attempt != self._attempt:
            self._attempt, self._said = status.attempt, set()
        for event in (Counter(status.events) - self._events).elements():
            log.log(logging.INFO if event.endswith(DRAINED) else logging.WARNING, "%s", event)
        self._events |= Counter(status.events)
        if status.warned and status.state == "running":
            self._say("The walltime is near, and the command has been warned")
        if status.state == "queued" and status.reason:
            self._say(status.reason, "Waiting in the queue: ")
        elif status.state in ("staging", "starting") and status.reason:
            self._say(status.reason, "Waiting: ")
        elif status.state == "staging":
            self._say(f"Staging {status.environment} to {nodes}")
        elif status.state == "starting":
            self._say("Starting Ray")
        if status.nodes and "ready" not in self._said:
            self._said.add("ready")
            where: dict[str, list[str]] = {}
            for node in status.nodes:
                for notice in node.notices:
                    where.setdefault(notice, []).append(node.name)
            for notice, names in where.items():
                log.warning("%s: %s", _some(names), notice)
            if status.state == "running":
                log.info("%s is ready on %s", status.name, _some([n.name for n in status.nodes]))

    def _say(self, line: str, opening: str = "") -> None:
        if line not in self._said:
            self._said.add(line)
            log.info("%s%s", opening, line)


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class LogFollower:
    """Follows the same files through one attempt after another."""

    def __init__(
        self, record: FolderStore, sinks: Callable[[Attempt], Mapping[Path, BinaryIO]]
    ) -> None:
        self._record, self._sinks = record, sinks
        self._number, self._tails = 0, list[Tail]()

    def pass_on(self) -> None:
        while True:
            for tail in self._tails:
                tail.pass_on()
            if self._number == self._record.number:
                return
            self._number += 1
            sinks = self._sinks(self._record.at(self._number).attempt)
            self._tails = [Tail(self._record.host, path, sink) for path, sink in sinks.items()]


class Tail:
    """Passes on what is added to a file, with no gap or repeat if the connection breaks."""

    def __init__(self, host: Host, path: Path, sink: BinaryIO) -> None:
        self._host, self._path, self._sink, self._offset = host, path, sink, 0

    def pass_on(self) -> None:
        while chunk := self._next():
            self._sink.write(chunk)
            self._sink.flush()
            self._offset += len(chunk)
            if len(chunk) < _PIECE:
                return

    def _next(self) -> bytes:
        try:
            return self._host.read_from(self._path, self._offset, _PIECE)
        except Gap as gap:
            lost = show_size(gap.offset - self._offset)
            log.warning("%s of %s were not kept; the end follows", lost, self._path.name)
            self._offset = gap.offset
            return self._next()
