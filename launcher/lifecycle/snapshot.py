"""All that is known of a cluster at one moment. `observe` makes it, and `decide` judges it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher.backends.base import JobState
from launcher.config.plan import Plan
from launcher.node.protocol.folders import AttemptFolder
from launcher.node.protocol.further_jobs import Survey
from launcher.state.model import AttemptState, Status
from launcher.state.store import Period


@dataclass(frozen=True)
class Answers:
    """What the scheduler said about one attempt's jobs, and what was known before it was asked."""

    before: AttemptState = field(default_factory=AttemptState)
    job: JobState = field(default_factory=lambda: JobState("queued"))
    further: Mapping[int, JobState] = field(default_factory=dict)  # by number


@dataclass(frozen=True)
class Culprit:
    """The job whose end has ended the attempt. It is the head's, unless a group is named."""

    job: JobState
    was_signalled: bool
    group: str = ""


@dataclass(frozen=True)
class Evidence:
    """What it takes to say why an attempt has ended. It is read only once that may be so."""

    culprit: Culprit
    exists: bool = True  # whether the cluster's record is still there
    is_next_stopped: bool = False  # whether the next attempt has an outcome already
    log_tail: str = ""
    eviction: str = ""  # why the site has taken the node that was lost
    out_of_memory: tuple[int, ...] = ()  # the ranks of the nodes that saw their memory fill up


@dataclass(frozen=True)
class Snapshot:
    plan: Plan
    attempt: AttemptFolder
    blank_status: Status  # has what needs no reading
    answers: Answers
    record: AttemptState  # read after the answers, and after `survey`
    evidence: Evidence
    survey: Survey = field(default_factory=Survey)
    node_names: tuple[str, ...] = ()  # by rank, if they are needed
    restarts_left: int = 0  # that are queued, or need no queue
    restart_causes: tuple[str, ...] = ()  # of the earlier attempts
    periods: tuple[Period | None, ...] = ()
