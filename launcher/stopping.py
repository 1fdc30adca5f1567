"""Ends a cluster: by asking its head, and then ever more firmly through its scheduler."""

from __future__ import annotations

import time
from contextlib import suppress

from launcher import control
from launcher.addition import additions_of
from launcher.backends import get_backend
from launcher.errors import ClusterError, SchedulerError
from launcher.node.attempt import Outcome
from launcher.record import Record
from launcher.status import Status, status_of, withdraw_other_jobs
from launcher.watching import watch

# How long a cluster has to stop by itself, then to obey a cancel, and then to go.
_GENTLE_SECONDS = 75
_OBEY_SECONDS = 25
_CANCEL_SECONDS = 120


def stop(record: Record, force: bool) -> Status:
    if not (status := status_of(record)).ending:
        status = _stop_first_job(record, force)
    _await_added_nodes(record)
    return status


def _stop_first_job(record: Record, force: bool) -> Status:
    backend, in_pods = get_backend(record.plan.backend), bool(record.plan.kube)
    with suppress(OSError):  # a full disk must not keep a cluster alive
        # The attempt may be ending by itself just now, and then the next must not start.
        for later in [] if in_pods else record.later_attempts()[:1]:
            later.claim(Outcome("stopped", 0))
        if not record.look().finished:
            record.claim(Outcome("stopped", 0))
    with suppress(SchedulerError):
        withdraw_other_jobs(record)
    if (signs := record.look()).finished and not in_pods:
        return _await_ending(record, _CANCEL_SECONDS)
    # A head with a shared folder also finds the outcome there.
    if not force and signs.head and (control.ask_to_stop(record) or not in_pods):
        with suppress(ClusterError):
            return _await_ending(record, _GENTLE_SECONDS)
    backend.cancel(record)
    with suppress(ClusterError):
        return _await_ending(record, _OBEY_SECONDS)
    backend.cancel(record, force=True)
    return _await_ending(record, _CANCEL_SECONDS)


def _await_ending(record: Record, seconds: float) -> Status:
    deadline, name = time.monotonic() + seconds, record.plan.name
    for status in watch(record):
        if not status.ending and time.monotonic() > deadline:
            raise ClusterError(
                f"{name} has not stopped after {seconds:g} s",
                hint=f"launcher status {name}, or launcher down {name} --force",
            )
    return status


def _await_added_nodes(record: Record) -> None:
    """They see the head's end by themselves, and may still be clearing up."""
    backend, deadline = get_backend(record.plan.backend), time.monotonic() + _OBEY_SECONDS
    for addition in additions_of(record):
        if not (signs := addition.look()).started or signs.finished:
            continue
        with suppress(SchedulerError):  # one that was killed never says that it has finished
            if backend.ask(addition).state == "ended":
                continue
        while not addition.look().finished:
            if time.monotonic() > deadline:
                backend.cancel(addition, force=True)
                break
            time.sleep(0.1 * record.host.pace)
