"""Whether an attempt that has ended is followed by another.

The client and a head pod call `restart_cause`. The job script looks its answers up in a table.
"""

from __future__ import annotations

import itertools
from typing import Literal, get_args

from .outcome import OutcomeKind, silent_end

# Why a scheduler ended a job.
EndReason = Literal["walltime", "memory", "cancelled", "preempted", "node-failure"]
# How far a job got: not to its script, into it, or to a signal for the whole job.
Reached = Literal["queued", "started", "signalled"]
# The outcomes that can be a scheduler's doing. Any other one ends the cluster.
INTERRUPTIONS: tuple[OutcomeKind, ...] = ("walltime", "lost", "signalled", "failed")


def restart_cause(kind: OutcomeKind | None, reason: EndReason | None, reached: Reached) -> str:
    """Returns `walltime`, `preempted` or `lost`, or "" if no attempt should follow.

    `kind` is that of the attempt's outcome. The others describe the job that was at fault.
    """
    kind = kind or silent_end(has_started=reached != "queued").kind
    if kind not in INTERRUPTIONS or reason == "cancelled":
        return ""
    if kind == "walltime":
        return "walltime"
    # These can come before the job script's first line, or look like a failure to start.
    if reason == "preempted":
        return "preempted"
    if reason == "node-failure":
        return "lost"
    if kind == "failed" or reason == "memory":  # it would only happen again
        return ""
    if reason == "walltime":
        return "walltime"
    # A signal to the whole job that nothing explains was somebody's cancel.
    return "" if reached == "signalled" else "lost"


def reached(has_started: bool, was_signalled: bool) -> Reached:
    if was_signalled:
        return "signalled"
    return "started" if has_started else "queued"


def restart_table() -> dict[str, str]:
    """Returns every case that restarts, as KIND,REASON,REACHED with its cause."""
    cases = itertools.product(
        (None, *get_args(OutcomeKind)), (None, *get_args(EndReason)), get_args(Reached)
    )
    causes = {",".join(word or "" for word in case): restart_cause(*case) for case in cases}
    return {case: cause for case, cause in causes.items() if cause}
