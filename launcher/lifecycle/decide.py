"""Decides what a snapshot means, and what is to be done about it. It reads and changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from launcher.config.plan import SUBMIT_SECONDS
from launcher.lifecycle.apply import (
    Action,
    Cancel,
    Claim,
    Release,
    ReleaseDrainedNodes,
    ReplaceHead,
    SaveJobId,
    WithdrawQueuedJobs,
)
from launcher.lifecycle.describe import describe
from launcher.lifecycle.explain import ending_of, unknown_ending
from launcher.lifecycle.snapshot import Snapshot
from launcher.node.protocol.outcome import never_starts, silent_end
from launcher.node.protocol.restarts import INTERRUPTIONS, reached, restart_cause
from launcher.state.model import Status
from launcher.util.files import encode_json

# An `up` may be asleep with its laptop, so only a very old plan is taken never to get its job.
_ABANDONED_SECONDS = 86400


class Decision(NamedTuple):
    """The status is this attempt's, once the actions have been taken."""

    status: Status
    actions: tuple[Action, ...] = ()


def decide(seen: Snapshot, now: float) -> Decision:
    record, job = seen.record, seen.answers.job
    if record.ending or record.restart_cause:
        return Decision(describe(seen, now, ending=record.ending))
    age = now - seen.plan.created_at
    if _is_over(seen, age):
        return _conclude(seen, now, age)
    if job.state == "unknown":
        return Decision(describe(seen, now, "unknown", job.reason))
    if job.state == "unsubmitted" and age > SUBMIT_SECONDS and record.state == "queued":
        reason = (
            f"its job has not been submitted; if its `up` is gone: launcher down {seen.plan.name}"
        )
        return Decision(describe(seen, now, "unknown", reason))
    return Decision(describe(seen, now), tuple(_upkeep(seen)))


def _is_over(seen: Snapshot, age: float) -> bool:
    """Whether the attempt's job has ended, and the scheduler has said all that it will."""
    before, job = seen.answers.before, seen.answers.job
    if job.state == "ended":
        return True
    if job.stranded_head:
        return not _can_replace_head(seen)
    if job.state == "unsubmitted":
        # A job that is submitted after its outcome was set finds that, and runs nothing.
        is_given_up = before.outcome or not seen.evidence.exists or age > _ABANDONED_SECONDS
        return bool(is_given_up) and not seen.record.started
    if not job.is_foreign:
        return before.finished and not _awaits_reason(seen)
    # Only the files can tell, and the next job may yet find a reason to start again.
    if _is_undecided(seen) and not (job.end_reason or seen.evidence.is_next_stopped):
        return False
    return before.finished or (before.outcome is not None and not _awaits_reason(seen))


def _awaits_reason(seen: Snapshot) -> bool:
    """Whether the job has got a signal that its scheduler has not explained yet."""
    outcome = seen.record.outcome
    if not outcome or seen.answers.job.end_reason:
        return False
    return outcome.kind == "signalled" or (outcome.kind == "lost" and seen.record.signalled)


def _is_undecided(seen: Snapshot) -> bool:
    """Whether another attempt could follow, and nobody has said if one does."""
    record = seen.record
    may_restart = seen.plan.queued and seen.attempt.number <= seen.plan.max_restarts
    is_interrupted = not record.outcome or record.outcome.kind in INTERRUPTIONS
    return may_restart and is_interrupted and record.decision is None


def _can_replace_head(seen: Snapshot) -> bool:
    """What the record has gained since the answer may be the work of a new head."""
    before = seen.answers.before
    has_work_left = seen.restarts_left or not before.started
    return bool(has_work_left) and not before.is_last


def _conclude(seen: Snapshot, now: float, age: float) -> Decision:
    """Completes the record of an attempt that is over. It is saved, because schedulers forget."""
    record, attempt = seen.record, seen.attempt
    if not seen.evidence.exists:  # so there is nothing to write to
        ending = ending_of(seen, record.outcome) if record.outcome else unknown_ending(seen)
        return Decision(describe(seen, now, ending=ending))
    actions: list[Action] = []
    outcome = record.outcome
    if not outcome:
        outcome = silent_end(record.started, seen.answers.job.reason)
        if seen.answers.job.state == "unsubmitted":
            outcome = outcome._replace(message="the job was never submitted")
        actions.append(Claim(attempt.outcome, outcome.encode()))

    cause = record.decision
    if _is_undecided(seen):
        culprit = seen.evidence.culprit
        progress = reached(record.started, culprit.was_signalled)
        cause = restart_cause(outcome.kind, culprit.job.end_reason, progress)
        if cause and not seen.restarts_left:
            if age < SUBMIT_SECONDS and not seen.evidence.is_next_stopped:
                return Decision(describe(seen, now, "stopping"))  # `up` may yet queue the next one
            cause = ""
        actions.append(Claim(attempt.decision, cause.encode()))
    if cause:
        actions.append(Claim(attempt.again, cause.encode()))
        return Decision(describe(seen, now, "stopping"), tuple(actions))

    ending = ending_of(seen, outcome)
    actions += [WithdrawQueuedJobs(), Release(), Claim(attempt.ending, encode_json(ending))]
    return Decision(describe(seen, now, ending=ending), tuple(actions))


def _upkeep(seen: Snapshot) -> Iterator[Action]:
    """Yields what a live cluster needs, and has nobody else to do for it just now."""
    record, before, job = seen.record, seen.answers.before, seen.answers.job
    if job.job_id and not record.allocation:
        yield SaveJobId(job.job_id)
    if job.stranded_head:
        yield ReplaceHead(job.stranded_head)
    if record.outcome:
        is_unwanted = record.outcome.kind in ("stopped", "refused") and not record.started
        if job.unschedulable or (is_unwanted and job.state == "queued"):
            yield Cancel()
        return
    # The answer no longer holds for a cluster that has got any further since.
    if job.unschedulable and record.state == before.state:
        yield Claim(seen.attempt.outcome, never_starts(job.pending_reason or job.reason).encode())
        yield Cancel()
    if job.holds_drained_nodes:
        yield ReleaseDrainedNodes()
    for progress, _ in seen.survey.coming(record.members.roll):
        answer = seen.answers.further.get(progress.job.number)
        if not answer:
            continue
        has_ended = answer.state == "ended"
        verdict = progress.verdict(
            has_ended, answer.unschedulable, answer.end_reason or answer.reason
        )
        if verdict:
            yield Claim(progress.job.folder.outcome, verdict.encode())
        if verdict and not has_ended:
            yield Cancel(progress.job)
