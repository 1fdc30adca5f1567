"""Stops a cluster: first by asking its head, and then ever more firmly through its scheduler."""

from __future__ import annotations

import time
from contextlib import closing, suppress

from launcher.backends.base import ForeignJobError
from launcher.backends.registry import get_backend
from launcher.errors import AccessError, ClusterError, SchedulerError
from launcher.lifecycle.head import route_to_head
from launcher.lifecycle.reconcile import poll, reconcile
from launcher.lifecycle.watch import watch
from launcher.state.model import Status
from launcher.state.store import ClusterStore
from launcher.util.progress import log
from launcher.util.retry import backoff, polling

# How long a cluster has to stop by itself, then to obey a cancel, and then a forced one.
_GENTLE_SECONDS = 75
_CANCEL_SECONDS = 25
_FORCE_SECONDS = 120


def stop(store: ClusterStore, force: bool) -> Status:
    """Returns once the nodes are released. With `force`, the head is not asked first."""
    status = reconcile(store)
    foreign = _foreign_job_error(store) if status.state == "unknown" else None
    if foreign:
        return _stop_through_files(store, force, foreign)
    if not status.ending:
        status = _stop_main_job(store, force)
    get_backend(store.plan.backend).scaler(store).await_stopped()
    return status


def _stop_main_job(store: ClusterStore, force: bool) -> Status:
    backend = get_backend(store.plan.backend)
    with suppress(OSError):  # a full disk must not keep a cluster alive
        store.request_stop()
    with suppress(SchedulerError):
        backend.withdraw_queued_jobs(store)
    attempt = store.read_state()
    # With shared files, the nodes see the request there, and the job ends when they have finished.
    shares_files = backend.caps.shared_files
    if attempt.finished and shares_files:
        return _await_ending(store, _FORCE_SECONDS)
    if not force and attempt.head and (_ask_head_to_stop(store) or shares_files):
        with suppress(ClusterError):
            return _await_ending(store, _GENTLE_SECONDS)
    backend.cancel(store)
    with suppress(ClusterError):
        return _await_ending(store, _CANCEL_SECONDS)
    backend.cancel(store, force=True)
    return _await_ending(store, _FORCE_SECONDS)


def _foreign_job_error(store: ClusterStore) -> ForeignJobError | None:
    with suppress(SchedulerError):
        try:
            poll(store)
        except ForeignJobError as error:
            return error
    return None


def _stop_through_files(store: ClusterStore, force: bool, foreign: ForeignJobError) -> Status:
    """Stops a cluster whose scheduler cannot be reached from here. Its nodes see the request."""
    name = store.plan.name
    has_started = store.read_state().started
    if not has_started and not force:
        raise ClusterError(
            f"{name} cannot be cancelled from here",
            detail=foreign.message,
            hint="run this where it was started; or --force, so that it ends as soon as it starts",
        )
    store.request_stop()
    for _ in polling(backoff(0.1, 1.5, 2), 0 if force else _GENTLE_SECONDS):
        if store.read_state().finished:
            break
    else:
        log.warning("%s is marked as stopped, but no job was cancelled: %s", name, foreign.message)
        store.write_file(store.attempt.finished, b"")
    return reconcile(store)


def _ask_head_to_stop(store: ClusterStore) -> bool:
    """Returns whether the head could be reached."""
    try:
        with closing(route_to_head(store).open()) as link:
            link.send_message(do="stop")
    except (AccessError, ClusterError, OSError):
        return False
    return True


def _await_ending(store: ClusterStore, seconds: float) -> Status:
    deadline = time.monotonic() + seconds
    for status in watch(store):
        if not status.ending and time.monotonic() > deadline:
            raise ClusterError(
                f"{status.name} has not stopped after {seconds:g} s",
                hint=f"launcher status {status.name}, or launcher down {status.name} --force",
            )
    return status
