"""Follows a cluster: its own state often, and its scheduler only now and then."""

from __future__ import annotations

import time
from collections.abc import Iterator

from launcher.backends.base import JobState
from launcher.backends.registry import get_backend
from launcher.errors import FAILURE_CODE, SchedulerError
from launcher.lifecycle.reconcile import poll, reconcile
from launcher.node.attempt import Outcome
from launcher.state.model import Status
from launcher.state.store import ClusterStore
from launcher.util.progress import log
from launcher.util.retry import backoff

_LONGEST_QUEUE_PAUSE = 30
_EAGER_SECONDS = 60  # most clusters start within this time


def watch(store: ClusterStore) -> Iterator[Status]:
    """Yields the status again and again. The last one has the ending."""
    poller = _Poller(store)
    began = time.monotonic()
    attempt_number = store.attempt_number
    seen_ending = (False, False)
    while True:
        attempt = store.advance_to_latest_attempt()
        if store.attempt_number != attempt_number:  # the last answer was about another job
            attempt_number = store.attempt_number
            poller = _Poller(store)
        is_ending = (attempt.outcome is not None, attempt.finished)
        if is_ending != seen_ending:  # the scheduler's answer is about to change
            seen_ending = is_ending
            poller.poll_again_in(0 if attempt.finished else 1)
        if poller.is_due() and not attempt.ending:
            poller.poll()
            had_finished = attempt.finished
            attempt = store.read_state()
            if attempt.finished != had_finished:
                continue  # it finished just now, so the answer is already out of date
        status = reconcile(store, poller.job, attempt)
        yield status
        if status.ending:
            return
        is_eager = time.monotonic() - began < _EAGER_SECONDS or attempt.outcome
        time.sleep((0.1 if is_eager else 0.5) * store.poll_factor)


class _Poller:
    """Polls the scheduler about one job, less and less often."""

    def __init__(self, store: ClusterStore) -> None:
        self.job = JobState("queued")  # the last answer
        self._store = store
        self._is_silent = False
        self.poll_again_in(0)

    def poll_again_in(self, seconds: float) -> None:
        """Also starts the backoff anew."""
        store = self._store
        longest = _LONGEST_QUEUE_PAUSE if store.plan.queued else 2 * store.poll_factor
        self._pauses = backoff(0.8, 1.6, longest)
        self._due = time.monotonic() + seconds

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def poll(self) -> None:
        try:
            self.job = poll(self._store)
            self._is_silent = False
            if self.job.unschedulable:
                self._withdraw()
        except SchedulerError as error:
            if not self._is_silent:
                log.warning("%s; still waiting\n  %s", error.message, error.detail)
            self._is_silent = True
        self._due = time.monotonic() + next(self._pauses)

    def _withdraw(self) -> None:
        reason = self.job.pending_reason or self.job.reason
        message = f"can never run, so its job was withdrawn\n{reason}"
        self._store.set_outcome_if_unset(Outcome("refused", FAILURE_CODE, message=message))
        get_backend(self._store.plan.backend).cancel(self._store)
