"""Stops a cluster: first by asking its head, and then ever more firmly through its scheduler."""

from __future__ import annotations

import time
from contextlib import closing, suppress

from launcher.backends.registry import get_backend
from launcher.errors import AccessError, ClusterError, SchedulerError
from launcher.lifecycle.head import route_to_head
from launcher.lifecycle.reconcile import reconcile
from launcher.lifecycle.watch import watch
from launcher.state.model import Status
from launcher.state.store import ClusterStore

# How long a cluster has to stop by itself, then to obey a cancel, and then a forced one.
_GENTLE_SECONDS = 75
_CANCEL_SECONDS = 25
_FORCE_SECONDS = 120


def stop(store: ClusterStore, force: bool) -> Status:
    """Returns once the nodes are released. With `force`, the head is not asked first."""
    status = reconcile(store)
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
