"""The head's side of the jobs in added/: it follows them, and submits those that it needs."""

from __future__ import annotations

import errno
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..host.context import NodeContext
from ..protocol.attempt import FAILURE_CODE, Attempt, Outcome, has_appeared, load, publish
from ..protocol.constants import UNNAMED_GROUP, first_free_slot
from ..protocol.errors import NodeError
from ..protocol.groups import Group, group_jobs
from ..protocol.log import log
from ..protocol.schema import JobTemplates, WorkerJob
from .autoscaler import NodeSupply, Outlook
from .host_calls import HostCalls
from .members import Member

_CHECK_SECONDS = 30  # between two questions to the scheduler about waiting jobs
_READ_SECONDS = 3  # between two looks at the files of jobs whose nodes are coming
_CLIENT_SECONDS = 60  # in which `up` submits the groups' jobs, after the head's
_SHORTEST_JOB_SECONDS = 60


@dataclass
class _Job:
    files: Attempt
    request: WorkerJob
    is_own: bool = False  # whether the autoscaler submitted it
    started_at: float | None = None
    checked_at: float = field(default_factory=time.monotonic)
    given_up: set[str] = field(default_factory=set)  # the ids of nodes that will not come

    @property
    def ids(self) -> list[str]:
        return [f"{self.files.folder.name}.{rank}" for rank in range(self.request["nodes"])]


class WorkerJobs(NodeSupply):
    """`deadline` is when the cluster's walltime ends, in seconds since 1970."""

    def __init__(self, context: NodeContext, deadline: float | None) -> None:
        self._context = context
        self._attempt = context.attempt
        self._number = int(context.attempt.folder.name)
        self._deadline = deadline
        self._calls = HostCalls(context.attempt, is_rationed=context.plan["queued"])
        self._required = group_jobs(context.plan["resources"], self._number)
        self._jobs: list[_Job] = []  # of this attempt
        self._last_number = 0
        self._next_read = 0.0
        self._next_check = 0.0
        self.are_groups_queued = bool(self._required)

    def follow_groups(self, is_done: threading.Event) -> None:
        """Sees to it, until `is_done`, that the groups' first jobs either start or fail."""
        if self._required:
            threading.Thread(target=self._follow_groups, args=[is_done], daemon=True).start()

    def group_failure(self) -> Outcome | None:
        """Returns how the job of a group has ended, as an outcome of the whole attempt."""
        for number, group in self._required:
            outcome = self._attempt.added(number).outcome()
            # A job whose nodes were all drained has ended too, and blames none of them.
            if not outcome or (outcome.rank is None and has_appeared(self._attempt.ready)):
                continue
            rank = None if outcome.rank is None else group.ranks[outcome.rank]
            if outcome.kind in ("signalled", "stopped"):
                message = f"the job of the group {group.name} was cancelled, preempted or killed"
                return Outcome("lost", FAILURE_CODE, outcome.phase, rank, message)
            message = outcome.message
            if rank is None:
                message = f"the group {group.name} did not come: {message}"
            return outcome._replace(rank=rank, message=message)
        return None

    def node_name(self, rank: int) -> str:
        for number, group in self._required:
            if rank in group.ranks:
                return self._attempt.added(number).node_name(group.ranks.index(rank))
        return self._attempt.node_name(rank)

    def look(self, members: list[Member]) -> Outlook:
        self._discover()
        up = {member.id for member in members if member.facts}
        left = {member.id for member in members if member.gone and not member.draining}
        unwanted = {member.id for member in members if member.draining}
        reads_files = time.monotonic() >= self._next_read
        if reads_files:
            self._next_read = time.monotonic() + _READ_SECONDS
        outlook = Outlook(Counter(), set())
        waiting = []
        for job in self._jobs:
            missing = set(job.ids) - up - unwanted - job.given_up
            if not missing:
                continue
            lost = (missing & left) | (self._not_coming(job, missing) if reads_files else set())
            job.given_up |= lost
            outcome = job.files.outcome() if lost else None
            if lost and not (outcome and outcome.kind == "stopped"):
                outlook.failed.add(job.request["group"])
            outlook.coming[job.request["group"]] += len(missing - lost)
            if missing - lost:
                waiting.append(job)
        self._check_one(waiting)
        return outlook

    def add(self, group: Group, count: int, members: list[Member]) -> int:
        seconds = int(self._deadline - time.time()) if self._deadline else 0
        if (self._deadline and seconds < _SHORTEST_JOB_SECONDS) or not self._calls.may_call():
            return 0
        templates: JobTemplates = load(self._attempt.job_templates)
        request: WorkerJob = {
            "attempt": self._number,
            "nodes": min(count, len(templates["scripts"][group.name])),
            "first": first_free_slot(self._taken_slots(group, members), 1),
            "time": seconds if self._context.plan["queued"] else 0,
            "group": group.name,
            "required": False,
        }
        job = self._create(request, templates)
        try:
            self._submit(job)
        except NodeError as error:
            # If the scheduler has taken it after all, it finds this and ends.
            self._give_up(job)
            raise NodeError(
                f"{self._context.name} could not submit their job: {error}\n"
                "  try: `launcher doctor --deep`, which tells if this site's nodes may submit jobs"
            ) from None
        return request["nodes"]

    def withdraw(self, group: Group, count: int, members: list[Member]) -> int:
        for job in reversed(self._jobs):
            is_waiting = job.is_own and job.started_at is None and not job.given_up
            # A waiting job cannot shrink. If most of it is spare, a smaller one takes its place.
            is_spare = job.request["group"] == group.name and 2 * count >= job.request["nodes"]
            if not (is_waiting and is_spare and self._calls.may_call()):
                continue
            if has_appeared(job.files.started):
                continue
            self._give_up(job)
            self._calls.call("cancel", job.files, self._name_of(job))
            job.files.finished.touch()
            return job.request["nodes"]
        return 0

    def can_release(self, member: Member, members: list[Member]) -> bool:
        """A job's first host runs its script, and so is held for as long as the job has others."""
        number, _, rank = member.id.partition(".")
        if rank != "0" or not self._context.plan["queued"]:
            return True
        others = (each for each in members if each is not member and not each.gone)
        return not any(each.id.startswith(f"{number}.") for each in others)

    def _follow_groups(self, is_done: threading.Event) -> None:
        is_clients_turn = self._context.plan["queued"] and self._number == 1
        own_turn = time.monotonic() + (_CLIENT_SECONDS if is_clients_turn else 0)
        files = [self._attempt.added(number) for number, _ in self._required]
        waiting = [_Job(each, load(each.addition)) for each in files]
        while True:
            with suppress(OSError):
                submitted = [job for job in waiting if has_appeared(job.files.submission)]
                for job in waiting:
                    if job not in submitted and time.monotonic() >= own_turn:
                        self._submit_group(job)
                self.are_groups_queued = not all(has_appeared(each.started) for each in files)
                self._check_one(submitted)
            if is_done.wait(1):
                return

    def _submit_group(self, job: _Job) -> None:
        try:
            self._submit(job)
        except NodeError as error:
            self._fail(job, f"{self._context.name} could not submit its job: {error}")

    def _submit(self, job: _Job) -> None:
        seconds = job.request["time"]
        job_id = self._calls.call("submit", job.files, self._name_of(job), seconds)
        log(f"submitted added/{job.files.folder.name} {job_id}".strip())

    def _check_one(self, jobs: list[_Job]) -> None:
        """Asks the scheduler about the job that it was asked about longest ago, if that is due."""
        now = time.monotonic()
        due = [job for job in jobs if now > job.checked_at + _CHECK_SECONDS]
        if not (due and self._context.plan["queued"] and now > self._next_check):
            return
        if not self._calls.may_call():
            return
        job = min(due, key=lambda job: job.checked_at)
        job.checked_at = now
        self._next_check = now + _CHECK_SECONDS
        with suppress(NodeError):  # silence never means that a job has ended
            was_answered = has_appeared(job.files.submission / "code")
            if was_answered and not self._calls.call("find", job.files, self._name_of(job)):
                self._fail(job, "the scheduler no longer has their job")

    def _not_coming(self, job: _Job, missing: set[str]) -> set[str]:
        if job.files.outcome():
            return missing
        if job.started_at is None and has_appeared(job.files.started):
            job.started_at = time.monotonic()
        if job.started_at is None:
            return set()
        # A node that was killed says nothing. Staging and starting each have the timeout.
        if time.monotonic() > job.started_at + 2 * self._context.plan["start_timeout"]:
            return missing
        folders = {each: job.files.node(int(each.partition(".")[2])) for each in missing}
        return {each for each, folder in folders.items() if Attempt(folder).outcome()}

    def _discover(self) -> None:
        """Takes note of the jobs that `up` and `scale` have added."""
        while has_appeared((files := self._attempt.added(self._last_number + 1)).folder):
            request: WorkerJob = load(files.addition)
            if not request:
                return
            self._last_number += 1
            if request["attempt"] == self._number:
                self._jobs.append(_Job(files, request))

    def _create(self, request: WorkerJob, templates: JobTemplates) -> _Job:
        """Makes the job's folder in one step, under the first number that `scale` has left."""
        script = templates["scripts"][request["group"]][request["nodes"] - 1]
        script = script.replace(templates["slot"], str(request["first"]))
        parent = self._attempt.added(1).folder.parent
        draft = Attempt(Path(tempfile.mkdtemp(prefix=".draft-", dir=parent)))
        try:
            publish(draft.addition, request)
            (draft.folder / "joins").write_text(f"{self._number}\n")
            (draft.folder / "size.env").write_text(templates["sizes"][request["group"]])
            for _ in range(10):
                self._discover()
                files = self._attempt.added(self._last_number + 1)
                text = script.replace(templates["number"], files.folder.name)
                (draft.folder / "job.sh").write_text(text, "utf-8", "surrogateescape")
                try:
                    draft.folder.rename(files.folder)
                except OSError as error:
                    if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                        raise
                    continue
                self._last_number += 1
                self._jobs.append(_Job(files, request, is_own=True))
                return self._jobs[-1]
            raise NodeError(f"{files.addition} is damaged")
        finally:
            shutil.rmtree(draft.folder, ignore_errors=True)

    def _taken_slots(self, group: Group, members: list[Member]) -> set[int]:
        gone = {member.id for member in members if member.gone}
        # The head's own job has the unnamed workers' first slots.
        in_head_job = self._context.resources["nodes"] if group.name == UNNAMED_GROUP else 0
        slots = {rank for rank in range(in_head_job) if str(rank) not in gone}
        for job in self._jobs:
            if job.request["group"] == group.name:
                ids = enumerate(job.ids, job.request["first"])
                slots.update(slot for slot, each in ids if each not in gone | job.given_up)
        return slots

    def _give_up(self, job: _Job) -> None:
        job.given_up.update(job.ids)
        job.files.set_outcome_if_unset(Outcome("stopped", 0))

    def _fail(self, job: _Job, message: str) -> None:
        job.files.set_outcome_if_unset(Outcome("failed", FAILURE_CODE, message=message))

    def _name_of(self, job: _Job) -> str:
        return f"{self._context.plan['job_name']}.a{job.files.folder.name}"
