"""Works out a cluster's status from its own state and its scheduler's answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from launcher.backends.base import ForeignJobError, JobState, ScalingProgress
from launcher.backends.registry import get_backend
from launcher.errors import FAILURE_CODE, SchedulerError
from launcher.lifecycle.ending import ending_of
from launcher.node.protocol.attempt import Outcome
from launcher.state.model import AttemptState, Ending, EndReason, Ready, State, Status
from launcher.state.store import ClusterStore
from launcher.util.text import shortened

# The plan is saved just before its job is submitted, and a scheduler can be slow to answer.
_SUBMIT_SECONDS = 150
_RESTART_CAUSES = {
    "walltime": "reached its walltime",
    "preempted": "was preempted",
    "lost": "lost a node",
}


def reconcile(
    store: ClusterStore, job: JobState | None = None, attempt: AttemptState | None = None
) -> Status:
    """Returns the cluster's status, and finalizes the cluster if it turns out to have ended.

    Finalizing saves the ending and cancels the cluster's jobs that are still queued. The
    scheduler is polled unless `job` is given, which must then be older than `attempt`.
    """
    if not attempt:
        attempt = store.read_state() if job else store.advance_to_latest_attempt()
    if attempt.ending:
        return describe(store, attempt, ending=attempt.ending)
    polls_here = job is None
    if job is None:
        try:
            job = poll(store)
            attempt = store.read_state()
        except SchedulerError as error:
            return describe(store, attempt, reason=f"{error.message}: {error.detail}".strip(": "))

    ending = None if attempt.restart_cause else _finalize(store, job, attempt)
    if polls_here and not ending and store.plan.max_restarts and store.read_state().restart_cause:
        return reconcile(store)
    state = _state_of(attempt)
    reason = _waiting_reason(state, job)
    if polls_here and state == "running" and not ending:
        scaler = get_backend(store.plan.backend).scaler(store)
        waiting = scaler.poll_worker_jobs(attempt.members)
        reason = f"added nodes wait: {waiting}" if waiting else ""
    status = describe(store, attempt, state, reason, ending)
    if status.state == "queued":
        return replace(status, expected_start=job.expected_start)
    return status


def describe(
    store: ClusterStore,
    attempt: AttemptState | None,
    state: State = "unknown",
    reason: str = "",
    ending: Ending | None = None,
) -> Status:
    """Puts a status together, and changes nothing. With no `attempt`, it reads nothing either."""
    plan = store.plan
    known = attempt or AttemptState()
    ready = known.ready or Ready()
    restarts = tuple(_restart_events(store)) if attempt else ()
    departures = tuple(f"{node.name} {node.why}" for node in known.members.left)
    backend = get_backend(plan.backend)
    max_restarts = plan.max_restarts
    if attempt and not ending:
        # The client that queues them may have been refused, or interrupted.
        max_restarts = store.attempt_number - 1 + backend.queued_restarts(store)
    scaling = ScalingProgress()
    if known.ready:
        scaling = backend.scaler(store).progress(known.members)
    return Status(
        name=plan.name,
        site=plan.site,
        state=ending.state if ending else state,
        reason=reason,
        ending=ending,
        job=known.allocation.job if known.allocation else "",
        created=plan.created,
        environment=plan.environment,
        resources=plan.resources,
        command=plan.command,
        address=ready.address,
        dashboard=ready.dashboard,
        nodes=known.members.nodes,
        folder=store.location,
        output=str(store.attempt.output),
        ssh=store.ssh,
        attempt=store.attempt_number,
        max_restarts=max_restarts,
        idle_timeout=plan.idle_timeout,
        deadline=ready.deadline,
        warned=known.warned,
        pending=0 if ending else scaling.pending,
        events=restarts + known.members.autoscaling + departures + scaling.failures,
        run=store.run_number,
        reference=plan.name,
        time_used=store.time_used(attempt, has_ended=bool(ending)) if attempt else None,
    )


def poll(store: ClusterStore) -> JobState:
    """The scheduler's answer, allowing for a job that is still being submitted.

    A job that can never start is withdrawn.
    """
    backend = get_backend(store.plan.backend)
    try:
        job: JobState = backend.poll(store)
    except ForeignJobError as error:
        if not _files_show_end(store, error.end_reason, needs_clean_up=False):
            raise
        return JobState("ended", end_reason=error.end_reason)
    except SchedulerError:
        if not _files_show_end(store, None, needs_clean_up=True):
            raise
        return JobState("ended")
    if job.unschedulable:
        message = f"can never run, so its job was withdrawn\n{job.pending_reason or job.reason}"
        store.set_outcome_if_unset(Outcome("refused", FAILURE_CODE, message=message))
        backend.cancel(store)
    is_unknown = job.state == "ended" and not store.allocation() and not store.read_state().outcome
    if is_unknown and store.plan.age() < _SUBMIT_SECONDS:
        return JobState("queued", "being submitted")
    if job.state == "running" and backend.caps.queued:
        return _with_waiting_groups(store, job)
    return job


def _with_waiting_groups(store: ClusterStore, job: JobState) -> JobState:
    """Adds what a cluster holds and what it waits for, while the jobs of its groups are queued."""
    asked = store.plan.resources
    if not (asked.groups or asked.head_job):
        return job
    attempt = store.read_state()
    if attempt.ready or attempt.outcome:
        return job
    waiting = get_backend(store.plan.backend).scaler(store).poll_worker_jobs(attempt.members)
    if not waiting:
        return job
    held = [name for name in store.node_names() if not name.startswith("node ")]
    holding = f"it holds {shortened(held) or 'the head'}"
    return dataclasses.replace(job, pending_reason=f"{holding}, and {waiting}")


def _files_show_end(
    store: ClusterStore, end_reason: EndReason | None, needs_clean_up: bool
) -> bool:
    """Whether the cluster's own files say how it ended, for when its scheduler cannot."""
    attempt = store.read_state()
    kind = attempt.outcome.kind if attempt.outcome else None
    could_restart = kind in ("walltime", "lost", "signalled")
    if could_restart and end_reason not in ("cancelled", "memory"):
        for following in store.later_attempts()[:1]:
            if not following.read_state().outcome:
                return False
    if attempt.finished or needs_clean_up:
        return attempt.finished
    return bool(end_reason) if kind == "signalled" else kind is not None


def _state_of(attempt: AttemptState) -> State:
    if attempt.restart_cause:
        return "queued"
    if attempt.outcome:
        return "stopping"
    if attempt.ready:
        return "running"
    if attempt.head:
        return "starting"
    return "staging" if attempt.started else "queued"


def _waiting_reason(state: State, job: JobState) -> str:
    if state == "queued" and job.state == "queued" and job.reason:
        return job.reason
    return job.pending_reason if state in ("queued", "staging", "starting") else ""


def _restart_events(store: ClusterStore) -> Iterator[str]:
    for number in range(1, store.attempt_number):
        what = _RESTART_CAUSES.get(store.at_attempt(number).restart_cause(), "ended")
        yield f"attempt {number} of {store.plan.max_restarts + 1} {what}, so it starts again"


def _finalize(store: ClusterStore, job: JobState, attempt: AttemptState) -> Ending | None:
    """The cluster's ending, if it has one yet. It is saved, because schedulers forget."""
    if job.state != "ended" and not attempt.finished:
        return None
    outcome = attempt.outcome
    if not outcome:
        outcome = _record_silent_end(store, job, attempt)
    elif outcome.kind == "signalled" and not job.end_reason:
        if job.state != "ended":
            return None  # the scheduler is about to say why
        if outcome.rank is not None and not attempt.finished:
            outcome = _blame_head(outcome)
    elif outcome.kind == "lost" and job.script_killed and not job.end_reason:
        outcome = _blame_head(outcome)
    backend = get_backend(store.plan.backend)
    if backend.schedule_restart(store, job.end_reason):
        return None
    ending = ending_of(store, outcome, job)
    with suppress(SchedulerError, OSError):  # if they do start, they find that it is over and leave
        backend.withdraw_queued_jobs(store)
    with suppress(OSError):
        store.save_ending(ending)
    return ending


def _blame_head(outcome: Outcome) -> Outcome:
    """The scheduler ends the nodes, in any order, once the job script dies on the head's host."""
    return outcome._replace(kind="lost", rank=0, message="the node was lost")


def _record_silent_end(store: ClusterStore, job: JobState, attempt: AttemptState) -> Outcome:
    """Sets the outcome of a job that has ended without leaving one."""
    if not store.exists():
        what = f"has ended, and {store.location} is gone"
    elif attempt.started:
        what = "was killed"
    elif attempt.allocation:
        what = "ended before any node started"
    else:
        what = "was never submitted"
    message = f"the job {what} ({job.reason})" if job.reason else f"the job {what}"
    if attempt.started:
        # The job script would have said more, and it runs on the head's host.
        outcome = Outcome("lost", FAILURE_CODE, rank=0, message=message)
    else:
        outcome = Outcome("failed", FAILURE_CODE, message=message)
    with suppress(OSError):  # any node that is still there will see this and stop
        store.set_outcome_if_unset(outcome)
    # NFS remembers for a while that a file was missing, until this host writes beside it.
    return store.read_state().outcome or outcome
