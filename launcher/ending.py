"""Words how a cluster ended, from its outcome and its scheduler's verdict."""

from __future__ import annotations

import msgspec

from launcher.backends import Job
from launcher.errors import FAILURE_CODE
from launcher.node.attempt import Outcome
from launcher.record import Record
from launcher.units import show_size, show_time


class Ending(msgspec.Struct, frozen=True):
    state: str  # succeeded, failed or stopped
    cause: str  # command, down, idle, lease, failure, request, signal, or a scheduler's verdict
    exit_code: int
    message: str
    phase: str = ""
    node: str = ""
    note: str = ""


def ending_of(record: Record, outcome: Outcome, job: Job) -> Ending:
    asked = record.plan.resources
    # Every node is signalled at once, so the one that says so first is not the one at fault.
    blamed = outcome.rank if outcome.kind in ("failed", "lost") or not job.verdict else None
    node = "" if blamed is None else record.node_names()[blamed]
    phase = outcome.phase.strip("-")
    verdict = "walltime" if outcome.kind == "walltime" else job.verdict
    if outcome.kind == "exited" and not outcome.code:
        return Ending("succeeded", "command", 0, "the command exited 0", note=outcome.message)
    if outcome.kind == "idle":
        message = f"was idle for {show_time(record.plan.idle_timeout)}"
        return Ending("stopped", "idle", 0, message)
    if outcome.kind == "abandoned":
        message = f"lost its owner, whose lease of {show_time(record.plan.lease)} ran out"
        return Ending("stopped", "lease", FAILURE_CODE if record.plan.command else 0, message)
    # A cluster can outlive a task that was killed for memory, and then end for another cause.
    survived = outcome.kind == "stopped" or (outcome.kind == "exited" and outcome.code < 128)
    note = ""
    if verdict == "memory" and survived:
        verdict, note = "", "a process of this job was killed for using too much memory"
    if outcome.kind == "refused":
        return Ending("failed", "request", FAILURE_CODE, outcome.message)
    if outcome.kind == "stopped" and verdict in ("", "cancelled"):
        if record.plan.command:
            return Ending("stopped", "down", FAILURE_CODE, "was stopped before its command ended")
        return Ending("stopped", "down", 0, "was stopped")
    if verdict:
        limit = f" of {show_time(asked.time)}" if asked.time else ""
        restarts = ", or more --max-restarts" * bool(record.plan.command)
        message = {
            "walltime": f"reached its walltime{limit}\ntry: a longer --time{restarts}",
            "memory": f"was killed for using more than its {show_size(asked.memory)} of memory "
            "a node\ntry: more --memory",
            "cancelled": "was cancelled through the scheduler",
            "preempted": "was preempted by another job",
            "node-failure": f"lost {node or 'a node'}\n{_job_log(record, 5)}",
        }[verdict]
        return Ending("failed", verdict, FAILURE_CODE, message, phase, node)
    if outcome.kind == "exited":
        message = f"the command exited {outcome.code}"
        return Ending("failed", "command", outcome.code, message, note=note or outcome.message)
    if outcome.kind == "signalled":
        message = "was ended by a signal" + (f" on {node}" if node else "")
        return Ending("failed", "signal", FAILURE_CODE, message, phase, node)
    evidence = "" if node and phase else _job_log(record, 10)
    message = f"{outcome.message}\n{evidence}".strip()
    return Ending("failed", "failure", FAILURE_CODE, message, phase, node)


def _job_log(record: Record, lines: int) -> str:
    return record.host.tail(record.attempt.job_log, lines)
