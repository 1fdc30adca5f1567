"""Turns a cluster's outcome, and its scheduler's reason, into the ending that the user sees."""

from __future__ import annotations

from launcher.backends.base import JobState
from launcher.errors import FAILURE_CODE
from launcher.node.protocol.attempt import MEMORY_FULL, Outcome
from launcher.state.model import Ending, EndReason
from launcher.state.store import ClusterStore
from launcher.util.units import show_size, show_time


def ending_of(store: ClusterStore, outcome: Outcome, job: JobState) -> Ending:
    plan = store.plan
    if outcome.kind == "exited" and not outcome.code:
        return Ending("succeeded", "command", 0, "the command exited 0", note=outcome.message)
    if outcome.kind == "idle":
        return Ending("stopped", "idle", 0, f"was idle for {show_time(plan.idle_timeout)}")
    if outcome.kind == "abandoned":
        message = f"lost its owner, whose lease of {show_time(plan.lease)} ran out"
        return Ending("stopped", "lease", FAILURE_CODE if plan.command else 0, message)
    if outcome.kind == "refused":
        return Ending("failed", "request", FAILURE_CODE, outcome.message)

    end_reason = "walltime" if outcome.kind == "walltime" else job.end_reason
    note = ""
    # A cluster can outlive a task that was killed for memory, and then end for another cause.
    if end_reason == "memory" and (outcome.exited_by_itself or outcome.kind == "stopped"):
        end_reason = None
        note = "a process of this job was killed for using too much memory"
    if outcome.exited_by_itself:  # the scheduler acted later, while the nodes cleared up
        end_reason = None
    if outcome.kind == "stopped" and end_reason in (None, "cancelled"):
        if plan.command:
            return Ending("stopped", "down", FAILURE_CODE, "was stopped before its command ended")
        return Ending("stopped", "down", 0, "was stopped")

    node = _node_at_fault(store, outcome, job)
    if end_reason == "memory":
        node = _node_out_of_memory(store) or job.failed_node or node
    phase = outcome.phase.strip("-")
    if end_reason:
        message = _explain(store, end_reason, node)
        return Ending("failed", end_reason, FAILURE_CODE, message, phase, node)
    if outcome.kind == "exited":
        message = f"the command exited {outcome.code}"
        return Ending("failed", "command", outcome.code, message, note=note or outcome.message)
    if outcome.kind == "signalled":
        message = f"was ended by a signal on {node}" if node else "was ended by a signal"
        return Ending("failed", "signal", FAILURE_CODE, message, phase, node)
    evidence = "" if node and phase else store.job_log_tail(10)
    message = f"{outcome.message}\n{evidence}".strip()
    return Ending("failed", "failure", FAILURE_CODE, message, phase, node)


def _node_at_fault(store: ClusterStore, outcome: Outcome, job: JobState) -> str:
    if job.end_reason == "node-failure" and job.failed_node and outcome.kind != "exited":
        return job.failed_node
    # A scheduler signals every node at once, so the one that says so first is not to blame.
    is_first_witness = job.end_reason and outcome.kind not in ("failed", "lost")
    if outcome.rank is None or is_first_witness:
        return ""
    return store.node_names()[outcome.rank]


def _node_out_of_memory(store: ClusterStore) -> str:
    """The node whose agent saw its memory fill up, or the only one that there is."""
    names = store.node_names()
    marks = store.read_files(*(folder / MEMORY_FULL for folder in store.first_node_folders()))
    full = [name for name, mark in zip(names, marks, strict=True) if mark is not None]
    if full:
        return full[0]
    return names[0] if len(names) == 1 else ""


def _explain(store: ClusterStore, end_reason: EndReason, node: str) -> str:
    asked = store.plan.resources
    match end_reason:
        case "walltime":
            limit = f" of {show_time(asked.time)}" if asked.time else ""
            restarts = ", or more --max-restarts" if store.plan.command else ""
            return f"reached its walltime{limit}\ntry: a longer --time{restarts}"
        case "memory":
            memory = show_size(asked.head_group.shape.memory)  # the other groups are other jobs
            where = f"on {node}" if node else "a node"
            flag = "--head-memory" if asked.head else "--memory"
            return (
                f"was killed for using more than its {memory} of memory {where}\ntry: more {flag}"
            )
        case "cancelled":
            return "was cancelled through the scheduler"
        case "preempted":
            return "was preempted by another job"
        case "node-failure":
            return f"lost {node or 'a node'}, which the scheduler found to be down"
