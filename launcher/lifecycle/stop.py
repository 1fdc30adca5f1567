"""Ends a cluster: by asking its head, and then ever more firmly through its scheduler."""

from __future__ import annotations

import time
from contextlib import suppress

from launcher.backends import get_backend
from launcher.backends.batch.worker_job import worker_jobs_of
from launcher.errors import ClusterError, SchedulerError
from launcher.lifecycle.reconcile import reconcile, withdraw_other_jobs
from launcher.lifecycle.watch import watch
from launcher.node.attempt import Outcome
from launcher.state import head_client
from launcher.state.folder_store import FolderStore
from launcher.state.model import Status

# How long a cluster has to stop by itself, then to obey a cancel, and then to go.
_GENTLE_SECONDS = 75
_OBEY_SECONDS = 25
_CANCEL_SECONDS = 120


def stop(record: FolderStore, force: bool) -> Status:
    if not (status := reconcile(record)).ending:
        status = _stop_first_job(record, force)
    _await_added_nodes(record)
    return status


def _stop_first_job(record: FolderStore, force: bool) -> Status:
    backend, in_pods = get_backend(record.plan.backend), bool(record.plan.kube)
    with suppress(OSError):  # a full disk must not keep a cluster alive
        # The attempt may be ending by itself just now, and then the next must not start.
        for later in [] if in_pods else record.later_attempts()[:1]:
            later.claim(Outcome("stopped", 0))
        if not record.read_state().finished:
            record.claim(Outcome("stopped", 0))
    with suppress(SchedulerError):
        withdraw_other_jobs(record)
    if (signs := record.read_state()).finished and not in_pods:
        return _await_ending(record, _CANCEL_SECONDS)
    # A head with a shared folder also finds the outcome there.
    if not force and signs.head and (head_client.ask_to_stop(record) or not in_pods):
        with suppress(ClusterError):
            return _await_ending(record, _GENTLE_SECONDS)
    backend.cancel(record)
    with suppress(ClusterError):
        return _await_ending(record, _OBEY_SECONDS)
    backend.cancel(record, force=True)
    return _await_ending(record, _CANCEL_SECONDS)


def _await_ending(record: FolderStore, seconds: float) -> Status:
    deadline, name = time.monotonic() + seconds, record.plan.name
    for status in watch(record):
        if not status.ending and time.monotonic() > deadline:
            raise ClusterError(
                f"{name} has not stopped after {seconds:g} s",
                hint=f"launcher status {name}, or launcher down {name} --force",
            )
    return status


def _await_added_nodes(record: FolderStore) -> None:
    """They see the head's end by themselves, and may still be clearing up."""
    backend, deadline = get_backend(record.plan.backend), time.monotonic() + _OBEY_SECONDS
    for addition in worker_jobs_of(record):
        if not (signs := addition.read_state()).started or signs.finished:
            continue
        with suppress(SchedulerError):  # one that was killed never says that it has finished
            if backend.ask(addition).state == "ended":
                continue
        while not addition.read_state().finished:
            if time.monotonic() > deadline:
                backend.cancel(addition, force=True)
                break
            time.sleep(0.1 * record.host.pace)
