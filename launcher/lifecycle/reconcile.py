"""What state a cluster is in, from its own files and its scheduler's word."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

import msgspec

from launcher.backends import JobState, get_backend
from launcher.backends.batch import growth
from launcher.backends.batch.worker_job import worker_jobs_of
from launcher.errors import FAILURE_CODE, SchedulerError
from launcher.lifecycle.ending import ending_of
from launcher.node.attempt import Outcome, OutcomeKind
from launcher.state.folder_store import AttemptState, FolderStore
from launcher.state.model import Ending, Node, Status

# A record is written just before its job is submitted, and sbatch can be slow.
_SUBMIT_SECONDS = 150
# After any other verdict there is no restart.
_VERDICT_CAUSES = {"": "", "walltime": "walltime", "preempted": "preempted", "node-failure": "lost"}
_RESTART_CAUSES = {
    "walltime": "reached its walltime",
    "preempted": "was preempted",
    "lost": "lost a node",
}


def reconcile(
    record: FolderStore, job: JobState | None = None, signs: AttemptState | None = None
) -> Status:
    """Asks the scheduler, unless the end is known or `job` is its answer from before `signs`."""
    signs = signs or (record.read_state() if job else record.advance_to_latest_attempt())
    if signs.ended:
        return describe(record, signs, ending=msgspec.convert(signs.ended, Ending))
    if is_own_answer := not job:
        try:
            job, signs = ask(record), record.read_state()
        except SchedulerError as error:
            return describe(record, signs, reason=f"{error.message}: {error.detail}".strip(": "))
    assert job
    ending = None if signs.again else _settle(record, job, signs)
    if is_own_answer and not ending and record.plan.max_restarts and record.read_state().again:
        return reconcile(record)
    state = _phase(signs)
    reason = job.reason if state == job.state == "queued" else ""
    reason = reason or (job.pending_reason if state in ("queued", "staging", "starting") else "")
    if is_own_answer and state == "running" and not ending:
        waits = growth.ask_after(record, signs.members or signs.ready or {})
        reason = waits and f"added nodes wait: {waits}"
    return describe(record, signs, state, reason, ending)


def describe(
    record: FolderStore,
    signs: AttemptState | None,
    state: str = "unknown",
    reason: str = "",
    ending: Ending | None = None,
) -> Status:
    plan, ready = record.plan, (signs and signs.ready) or {}
    members = (signs and signs.members) or ready
    pending, events = growth.news(record, members, over=bool(ending)) if ready else (0, [])
    return Status(
        name=plan.name,
        site=plan.site,
        state=ending.state if ending else state,
        reason=reason,
        ending=ending,
        job=signs.allocation.job if signs and signs.allocation else "",
        created=plan.created,
        environment=plan.environment,
        resources=plan.resources,
        command=plan.command,
        address=ready.get("address", ""),
        dashboard=ready.get("dashboard", ""),
        nodes=msgspec.convert(members.get("nodes", []), tuple[Node, ...]),
        folder=record.shown_folder,
        output=str(record.attempt.output),
        ssh=record.host.ssh,
        attempt=record.number,
        max_restarts=plan.max_restarts,
        idle_timeout=plan.idle_timeout,
        deadline=ready.get("deadline"),
        warned=bool(signs and signs.warned),
        pending=pending,
        events=(*(_restarts(record) if signs else ()), *events),
    )


def _restarts(record: FolderStore) -> Iterator[str]:
    for number in range(1, record.number):
        what = _RESTART_CAUSES.get(record.at(number).restart_cause(), "ended")
        yield f"attempt {number} of {record.plan.max_restarts + 1} {what}, so it starts again"


def ask(record: FolderStore) -> JobState:
    try:
        job = get_backend(record.plan.backend).ask(record)
    except SchedulerError:
        if not record.read_state().finished:
            raise
        return JobState("ended")
    if job.state == "ended" and not record.allocation() and not record.read_state().outcome:
        age = time.time() - datetime.fromisoformat(record.plan.created).timestamp()
        return JobState("queued", "being submitted") if age < _SUBMIT_SECONDS else job
    return job


def _phase(signs: AttemptState) -> str:
    phases = {
        "queued": signs.again,
        "stopping": signs.outcome,
        "running": signs.ready,
        "starting": signs.head,
        "staging": signs.started,
    }
    return next((phase for phase, sign in phases.items() if sign), "queued")


def _settle(record: FolderStore, job: JobState, signs: AttemptState) -> Ending | None:
    """The ending, if there is one yet. It is saved, because schedulers forget."""
    if job.state != "ended" and not signs.finished:
        return None
    outcome = signs.outcome
    if outcome and outcome.kind == "signalled" and job.state != "ended" and not job.end_reason:
        return None  # the scheduler is about to say why
    if not outcome:
        said = f" ({job.reason})" if job.reason else ""
        what = "was killed" if signs.started else "ended before any node started"
        if not record.exists():
            what = f"has ended, and {record.shown_folder} is gone"
        elif not signs.allocation and not signs.started:
            what = "was never submitted"
        # The job script, which would have said more, runs on the head's host.
        kind: OutcomeKind = "lost" if signs.started else "failed"
        rank = 0 if signs.started else None
        outcome = Outcome(kind, FAILURE_CODE, rank=rank, message=f"the job {what}{said}")
        with suppress(OSError):  # any node that is still there will see this and stop
            record.claim(outcome)
        # NFS remembers for a while that a file was missing, until this host writes beside it.
        outcome = record.read_state().outcome or outcome
    elif outcome.kind == "signalled" and outcome.rank and not (signs.finished or job.end_reason):
        # The scheduler ends the workers once the job script has died with the head's host.
        outcome = outcome._replace(kind="lost", rank=0, message="the node was lost")
    cause = _VERDICT_CAUSES.get(job.end_reason)
    if cause is not None and record.decide_restart(cause):
        return None
    ending = ending_of(record, outcome, job)
    with suppress(SchedulerError, OSError):  # they would find that it is over, and leave
        withdraw_other_jobs(record)
    with suppress(OSError):
        record.save_ending(ending)
    return ending


def withdraw_other_jobs(record: FolderStore) -> None:
    """Cancels the restarts and the added nodes that still wait in the queue."""
    if record.plan.queued:
        # The last restart goes first, or it would be free to start.
        for other in [*reversed(record.later_attempts()), *worker_jobs_of(record)]:
            if not (signs := other.read_state()).started and not signs.finished:
                get_backend(record.plan.backend).cancel(other)
