"""Follows a cluster closely through its files, and its scheduler only now and then."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from launcher.backends import Job
from launcher.errors import SchedulerError
from launcher.progress import log
from launcher.record import Record
from launcher.status import Status, ask, status_of
from launcher.units import counted

_LONGEST_PAUSE = 30


def watch(record: Record) -> Iterator[Status]:
    """Yields the status again and again, up to and including the ending."""
    job = Job("queued")
    due, pause, seen, silent = 0.0, 0.5, (False, False), False
    began = time.monotonic()
    while True:
        signs = (record.attempt.outcome() is not None, record.attempt.finished.exists())
        if signs != seen:  # the end is near, so the scheduler's answer is about to change
            due, pause, seen = time.monotonic() + (0 if signs[1] else 1), 0.5, signs
        if time.monotonic() >= due and not record.ended.exists():
            try:
                job, silent = ask(record), False
            except SchedulerError as error:
                if not silent:
                    log.warning("%s; still waiting\n  %s", error.message, error.detail)
                silent = True
            pause = min(pause * 1.6, _LONGEST_PAUSE if record.plan.queued else 2)
            due = time.monotonic() + pause
        # If `finished` appeared just now, the answer that we hold is older than it.
        if record.attempt.finished.exists() != signs[1]:
            continue
        status = status_of(record, job)
        yield status
        if status.ending:
            return
        time.sleep(0.1 if time.monotonic() - began < 60 or signs[0] else 0.5)


class Narrator:
    """Says each change once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def tell(self, status: Status) -> None:
        nodes = counted(status.resources.nodes, "node")
        if status.state == "queued" and status.reason:
            self._say(f"Waiting in the queue: {status.reason}")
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

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log.info(line)


def _some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class Tail:
    """Passes on what is added to a file. Opening it anew is what makes NFS show that."""

    def __init__(self, path: Path, sink: BinaryIO) -> None:
        self._path, self._sink, self._offset = path, sink, 0

    def pass_on(self) -> None:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while chunk := file.read(1 << 16):
                self._sink.write(chunk)
                self._sink.flush()
                self._offset += len(chunk)
