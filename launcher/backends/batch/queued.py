"""A cluster as a job in a batch scheduler's queue."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.backends.base import ForeignJobError, JobState, NodeShell
from launcher.backends.batch.backend import FolderBackend
from launcher.backends.batch.scheduler import BatchJob, Scheduler, capabilities_of
from launcher.backends.batch.submission import (
    await_answer,
    find_job_id,
    require_submit_program,
    submit_job,
)
from launcher.backends.batch.worker_job import WorkerJob, required_jobs, worker_jobs_of
from launcher.config.plan import Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.sites import Site
from launcher.state.folder_store import FolderStore
from launcher.state.model import Allocation, EndReason
from launcher.util.progress import log
from launcher.util.retry import backoff, polling
from launcher.util.units import counted

_TAKE_BACK_SECONDS = 60
# The word that scripts/job/restart.sh takes for each reason that allows a restart.
_RESTART_CAUSES: dict[EndReason | None, str] = {
    None: "",
    "walltime": "walltime",
    "preempted": "preempted",
    "node-failure": "lost",
}


class QueuedBackend(FolderBackend):
    scheduler: Scheduler

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.name = scheduler.name
        self.caps = capabilities_of(scheduler, queued=True)

    def enclosing_job_id(self) -> str:
        in_allocation = self.scheduler.in_allocation
        return in_allocation.enclosing_job_id() if in_allocation else ""

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources:
        return self.scheduler.resolve_resources(request)

    def require_scheduler(self, request: Request) -> None:
        require_submit_program(self.scheduler, request)

    def header(self, job: BatchJob, site: Site) -> list[str]:
        return self.scheduler.header(job, site)

    def fan_out(self, job: BatchJob, script: Path, first_slot: int = 0) -> list[str]:
        return self.scheduler.fan_out(job, script)

    def submit(self, store: FolderStore) -> None:
        allocation = self.start_job(store)
        if not store.allocation():
            store.save_allocation(allocation)
        log.info("Submitted %s as job %s", store.plan.name, allocation.job)
        try:
            self._queue_groups(store)
        except RequestError:
            self._take_back(store)
            raise
        except SchedulerError as error:  # the head's job is in the queue, and must be followed
            log.warning("a group may not have been queued: %s", error.detail)
        self._queue_restarts(store)
        if store.group_jobs:
            self._queue_groups_of_restarts(store)

    def start_job(self, store: FolderStore) -> Allocation:
        title = self.scheduler.title
        earlier = (store.at_attempt(n).allocation() for n in range(1, store.attempt_number))
        after = [allocation.job for allocation in earlier if allocation]
        awaited = after or self._jobs_of_predecessor(store)
        job = dataclasses.replace(BatchJob.of(store), after=awaited)
        if isinstance(store, WorkerJob) and store.request.required:
            head = FolderStore(store.folder, store.host, store.plan)
            head_job = self._job_id(head.at_attempt(store.request.attempt))
            job = dataclasses.replace(job, after_start=head_job)
        job_id = submit_job(self.scheduler, job)
        first_word = None if awaited or job.after_start else self.scheduler.confirm(job, job_id)
        if first_word and first_word.unschedulable:
            self.cancel(store)
            raise RequestError(
                f"{title} can never run this job",
                detail=first_word.reason,
                hint="fewer --nodes or less of each, another --queue, or a change to the profile",
            )
        return Allocation(job_id)

    def poll(self, store: FolderStore) -> JobState:
        job_id = self._job_id(store)
        job = self.scheduler.poll(BatchJob.of(store), job_id)
        try:
            if job.found == "another":
                raise ForeignJobError(f"job {job_id} of this {self.scheduler.title} is not its job")
            if job.found == "none":
                self.require_own_scheduler(store)
        except ForeignJobError as error:
            error.end_reason = job.end_reason
            raise
        return job

    def cancel(self, store: FolderStore, force: bool = False) -> None:
        job = BatchJob.of(store)
        if not store.allocation():
            await_answer(job)
        job_id = self._job_id(store)
        if job_id and self.scheduler.poll(job, job_id).found == "ours":
            self.scheduler.cancel(job, job_id, force)
        job.host.shell('rm -f "$1"', job.variables)

    def schedule_restart(self, store: FolderStore, end_reason: EndReason | None) -> bool:
        if end_reason not in _RESTART_CAUSES or store.attempt_number > store.plan.max_restarts:
            return False
        if not self.queued_restarts(store):
            return False
        # The job may have been killed before it could decide this, so the same code is run here.
        script = 'source "$1/job/restart.sh" && goes_again "$2" "$3"'
        cause = _RESTART_CAUSES[end_reason]
        return not store.host.shell(script, store.runtime, store.attempt.folder, cause).code

    def queued_restarts(self, store: FolderStore) -> int:
        later = store.later_attempts()
        if all(attempt.allocation() for attempt in later[-1:]):
            return len(later)
        submissions = store.host.glob(store.submission.parent, "*.submit")
        return sum(attempt.submission in submissions for attempt in later)

    def withdraw_queued_jobs(self, store: FolderStore) -> None:
        # A job goes before the one that it waits for, or it would be free to start.
        for other in [*worker_jobs_of(store), *reversed(store.later_attempts())]:
            state = other.read_state()
            if not state.started and not state.finished:
                self.cancel(other)

    def shells_in_job(self, request: Request, job_id: str) -> Iterator[NodeShell]:
        return self.scheduler.shells_in_job(request.host, request.site, job_id)

    def _jobs_of_predecessor(self, store: FolderStore) -> list[str]:
        """The jobs of --after's cluster that have not ended. job.sh checks that one succeeded."""
        if not store.plan.after or isinstance(store, WorkerJob):
            return []
        first = FolderStore(Path(store.plan.after), store.host).at_attempt(1)
        attempts = [first, *first.later_attempts()]
        unfinished = [each for each in attempts if not each.read_state().finished]
        if unfinished and not first.plan.queued:
            raise RequestError(f"{first.plan.name} is not a job that {self.scheduler.title} has")
        try:
            return [self._job_id(each) for each in unfinished if self.poll(each).state != "ended"]
        except SchedulerError as error:
            message = f"cannot wait for {first.plan.name}: {error.message}"
            raise RequestError(message, detail=error.detail) from None

    def _queue_restarts(self, store: FolderStore) -> None:
        """Queues each restart behind the one before, as nobody may be there to do it later."""
        for later in store.later_attempts():
            try:
                later.save_allocation(self.start_job(later))
            except RequestError as error:
                leftovers = (later.submission, later.variables, later.attempt.folder)
                store.host.shell('rm -rf "$@"', *leftovers)
                if not store.read_state().outcome:
                    queued = counted(later.attempt_number - 2, "restart")
                    cause = error.detail or error.message
                    log.warning("only %s could be queued: %s", queued, cause)
                return
            except SchedulerError as error:  # the first job is in the queue, and must be followed
                log.warning("a restart may not have been queued: %s", error.detail)
                return

    def _queue_groups_of_restarts(self, store: FolderStore) -> None:
        for later in store.later_attempts()[: self.queued_restarts(store)]:
            try:
                self._queue_groups(later)
            except (RequestError, SchedulerError) as error:
                if not store.read_state().outcome:
                    cause = error.detail or error.message
                    log.warning("a restart's head will have to submit its own groups: %s", cause)
                return

    def _queue_groups(self, store: FolderStore) -> None:
        """Queues an attempt's groups behind its head. Not every site lets a node submit them."""
        for job in required_jobs(store):
            try:
                allocation = self.start_job(job)
            except RequestError as error:
                store.host.shell('rm -rf "$@"', job.submission, job.variables)
                message = f"the group {job.group}: {error.message}"
                raise RequestError(message, detail=error.detail, hint=error.hint) from None
            job.save_allocation(allocation)
            if store.attempt_number == 1:
                log.info("Submitted the group %s as job %s", job.group, allocation.job)

    def _take_back(self, store: FolderStore) -> None:
        """Ends the jobs of a cluster that cannot be whole, and waits for its head's to be gone."""
        store.request_stop()
        with suppress(SchedulerError):
            for job in [*reversed(required_jobs(store)), store]:
                self.cancel(job)
            for _ in polling(backoff(0.3, 1.5, 5), _TAKE_BACK_SECONDS):
                if self.poll(store).state == "ended":
                    return

    def _job_id(self, store: FolderStore) -> str:
        """The id of the store's job, or an empty string if there is no such job."""
        allocation = store.allocation()
        if allocation:
            return allocation.job
        job_id = find_job_id(self.scheduler, BatchJob.of(store))
        if job_id:
            with suppress(OSError):
                store.save_allocation(Allocation(job_id))
        return job_id
