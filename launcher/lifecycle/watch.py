"""Follows a cluster: its own state often, and its scheduler only now and then."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait

from launcher.backends.base import JobState
from launcher.backends.registry import get_backend
from launcher.errors import SchedulerError
from launcher.lifecycle.reconcile import describe, poll, reconcile
from launcher.state.model import Status
from launcher.state.store import ClusterStore
from launcher.util.progress import log
from launcher.util.retry import backoff

_LONGEST_QUEUE_PAUSE = 30
_EAGER_SECONDS = 60  # most clusters start within this time
# Once the command has exited, the scheduler can add no more than a note to the ending.
_LAST_WORD_SECONDS = 5


def watch(store: ClusterStore) -> Iterator[Status]:
    """Yields the status again and again, however slow the scheduler. The last has the ending."""
    poller = _Poller(store)
    began = time.monotonic()
    attempt_number = store.attempt_number
    seen_ending = (False, False)
    changed_at = began
    while True:
        job = poller.latest_answer()  # it must be older than the state that it is judged with
        attempt = store.advance_to_latest_attempt()
        if store.attempt_number != attempt_number:  # the last answer was about another job
            attempt_number = store.attempt_number
            poller = _Poller(store)
            continue
        is_ending = (attempt.outcome is not None, attempt.finished)
        if is_ending != seen_ending:  # the scheduler's answer is about to change
            seen_ending = is_ending
            changed_at = time.monotonic()
            poller.poll_again_in(0 if attempt.finished else 1)
        has_exited = attempt.outcome and attempt.outcome.exited_by_itself
        can_do_without = has_exited and time.monotonic() > changed_at + _LAST_WORD_SECONDS
        if attempt.finished and not (attempt.ending or poller.is_up_to_date or can_do_without):
            status = describe(store, attempt, "stopping")
        else:
            status = reconcile(store, job, attempt)
        yield status
        if status.ending:
            return
        is_eager = time.monotonic() - began < _EAGER_SECONDS or attempt.outcome
        poller.pause((0.1 if is_eager else 0.5) * store.poll_factor)


class _Poller:
    """Polls the scheduler about one job, less and less often, and in the background."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store.at_attempt(store.attempt_number)  # a copy, which stays at this attempt
        self._job = JobState("queued")
        self._call: Future[JobState] | None = None
        self._call_is_recent = False
        self._is_silent = False
        self.poll_again_in(0)

    def poll_again_in(self, seconds: float) -> None:
        """Starts the backoff anew, and takes the answers so far to be out of date."""
        store = self._store
        longest = _LONGEST_QUEUE_PAUSE if store.plan.queued else 2 * store.poll_factor
        self._pauses = backoff(0.8, 1.6, longest)
        self._due = time.monotonic() + seconds
        self._call_is_recent = False
        self.is_up_to_date = False

    def pause(self, seconds: float) -> None:
        """Starts a poll if one is due, and waits until it is answered or `seconds` have passed."""
        if not self._call and time.monotonic() >= self._due:
            self._call = Future()
            self._call_is_recent = True
            if get_backend(self._store.plan.backend).caps.submit_program:
                threading.Thread(target=self._poll, args=[self._call], daemon=True).start()
            else:  # there is no scheduler's command to be slow
                self._poll(self._call)
        if self._call:
            wait([self._call], seconds)
        else:
            time.sleep(seconds)

    def latest_answer(self) -> JobState:
        call = self._call
        if not call or not call.done():
            return self._job
        self._call = None
        if self._call_is_recent:
            self._due = time.monotonic() + next(self._pauses)
        try:
            self._job = call.result()
        except SchedulerError as error:
            if not self._is_silent:
                log.warning("%s", f"{error.message}; still waiting\n  {error.detail}".strip())
            self._is_silent = True
        else:
            self._is_silent = False
            self.is_up_to_date = self._call_is_recent
        return self._job

    def _poll(self, call: Future[JobState]) -> None:
        try:
            with self._store.without_deadline():  # the watcher's own reads have the deadline
                call.set_result(poll(self._store))
        except Exception as error:
            call.set_exception(error)
