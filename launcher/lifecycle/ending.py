"""Words how a cluster ended, from its outcome and its scheduler's verdict."""

from __future__ import annotations

from launcher.backends import JobState
from launcher.errors import FAILURE_CODE
from launcher.node.attempt import Outcome
from launcher.state.folder_store import FolderStore
from launcher.state.model import Ending
from launcher.util.units import show_size, show_time


def ending_of(record: FolderStore, outcome: Outcome, job: JobState) -> Ending:
    asked = record.plan.resources
    # Every node is signalled at once, so the one that says so first is not the one at fault.
    blamed = outcome.rank if outcome.kind in ("failed", "lost") or not job.end_reason else None
    node = "" if blamed is None else record.node_names()[blamed]
    phase = outcome.phase.strip("-")
    end_reason = "walltime" if outcome.kind == "walltime" else job.end_reason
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
    if end_reason == "memory" and survived:
        end_reason, note = "", "a process of this job was killed for using too much memory"
    if outcome.kind == "refused":
        return Ending("failed", "request", FAILURE_CODE, outcome.message)
    if outcome.kind == "stopped" and end_reason in ("", "cancelled"):
        if record.plan.command:
            return Ending("stopped", "down", FAILURE_CODE, "was stopped before its command ended")
        return Ending("stopped", "down", 0, "was stopped")
    if end_reason:
        limit = f" of {show_time(asked.time)}" if asked.time else ""
        restarts = ", or more --max-restarts" * bool(record.plan.command)
        message = {
            "walltime": f"reached its walltime{limit}\ntry: a longer --time{restarts}",
            "memory": f"was killed for using more than its {show_size(asked.memory)} of memory "
            "a node\ntry: more --memory",
            "cancelled": "was cancelled through the scheduler",
            "preempted": "was preempted by another job",
            "node-failure": f"lost {node or 'a node'}\n{_job_log(record, 5)}",
        }[end_reason]
        return Ending("failed", end_reason, FAILURE_CODE, message, phase, node)
    if outcome.kind == "exited":
        message = f"the command exited {outcome.code}"
        return Ending("failed", "command", outcome.code, message, note=note or outcome.message)
    if outcome.kind == "signalled":
        message = "was ended by a signal" + (f" on {node}" if node else "")
        return Ending("failed", "signal", FAILURE_CODE, message, phase, node)
    evidence = "" if node and phase else _job_log(record, 10)
    message = f"{outcome.message}\n{evidence}".strip()
    return Ending("failed", "failure", FAILURE_CODE, message, phase, node)


def _job_log(record: FolderStore, lines: int) -> str:
    return record.host.tail(record.attempt.job_log, lines)
