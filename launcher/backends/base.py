"""What every backend module provides, and the pieces that they share."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError
from launcher.sites import Site
from launcher.state.folder_store import Allocation, FolderStore

EndReason = Literal["", "walltime", "memory", "cancelled", "preempted", "node-failure"]


@dataclass(frozen=True)
class JobState:
    state: Literal["queued", "running", "ended"]
    reason: str = ""  # the scheduler's own words
    end_reason: EndReason = ""  # why the scheduler ended it, if it did
    pending_reason: str = ""  # why some of its nodes have not started, though others may have
    unschedulable: bool = False  # it is queued, and the scheduler says that it will stay so


class Backend(Protocol):
    QUEUED: bool

    def size(self, request: Request, dry_run: bool) -> Resources:
        """What the request comes to at this site, or a RequestError that says what would work."""

    def render(self, plan: Plan, site: Site, record: FolderStore) -> str:
        """The job script. A pure function."""

    def submit(self, record: FolderStore) -> Allocation:
        """A RequestError means that no job was made."""

    def ask(self, record: FolderStore) -> JobState:
        """A scheduler that does not answer is a SchedulerError, never an ended job."""

    def cancel(self, record: FolderStore, force: bool = False) -> None:
        """`force` is for a job that has outlasted a plain cancel."""


def refuse_options(request: Request, reason: str, *options: str) -> None:
    for option in options:
        if option in request.explicit_options:
            flag = option.replace("_", "-").replace("secrets", "secret")
            raise RequestError(f"--{flag} has no meaning {reason}", hint="leave it out")


def loading_modules(site: Site) -> str:
    return f"module load {shlex.join(site.modules)} || exit 125" if site.modules else ""


def job_script(
    site: Site, record: FolderStore, header: Sequence[str], fan_out: Sequence[str]
) -> str:
    set_up = filter(None, (loading_modules(site), site.prologue.strip("\n")))
    lines = ["#!/bin/bash", *header, "", *set_up]
    start = ["exec", "bash", str(record.runtime / "job.sh"), str(record.attempt.folder)]
    return "\n".join([*lines, f"{shlex.join(start)} \\\n  {shlex.join(fan_out)}", ""])
