"""Adds nodes to a cluster as further jobs, or on this machine as further processes."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Protocol

from launcher.backends.base import JobState, Scaler, ScalingProgress
from launcher.backends.batch.worker_job import (
    WorkerJob,
    WorkerRequest,
    pending_jobs,
    scaling_progress,
    worker_jobs_of,
)
from launcher.config.capabilities import Capabilities
from launcher.config.options import Options
from launcher.config.plan import Resources
from launcher.config.platform import ACCELERATORS
from launcher.config.request import Request
from launcher.errors import FAILURE_CODE, ClusterError, RequestError, SchedulerError
from launcher.hosts import transfer
from launcher.node.protocol.attempt import Outcome
from launcher.node.protocol.constants import UNNAMED_GROUP, first_free_slot
from launcher.sites import Site
from launcher.state.folder_store import FolderStore
from launcher.state.model import Allocation, Members
from launcher.util.progress import log
from launcher.util.units import MIB, counted

_CLEAN_UP_SECONDS = 25


class JobRunner(Protocol):
    """The part of FolderBackend that the scaler uses."""

    caps: Capabilities

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources: ...
    def saved_profile(self, store: FolderStore) -> Site | None: ...
    def job_script(self, store: FolderStore, site: Site) -> str: ...
    def start_job(self, store: FolderStore) -> Allocation: ...
    def poll(self, store: FolderStore) -> JobState: ...
    def cancel(self, store: FolderStore, force: bool = False) -> None: ...


class BatchScaler(Scaler):
    def __init__(self, store: FolderStore, runner: JobRunner, group: str) -> None:
        self._group = group
        self._store = store
        self._runner = runner
        self._warned_of: set[str] = set()

    def progress(self, members: Members) -> ScalingProgress:
        return scaling_progress(self._store, members)

    def pending(self, members: Members) -> int:
        return sum(len(ids) for _, ids in self._pending_jobs(members))

    def add(self, count: int, members: Members) -> None:
        store = self._store
        plan = store.plan
        if plan.resources.within:
            raise RequestError(
                f"{plan.name} is a part of job {plan.resources.within}, and cannot outgrow that",
                hint="start the cluster outside the allocation",
            )
        site = self._runner.saved_profile(store)
        assert site
        if plan.queued:  # its nodes must come from the scheduler that has the head
            self._runner.poll(store)
        others = worker_jobs_of(store)
        first_slot = first_free_slot(self._taken_slots(members, others), count)
        if plan.queued:
            self._require_fit(site, count)
        else:
            self._require_devices(first_slot + count)
        seconds = self._seconds_left()
        request = WorkerRequest(store.attempt_number, count, first_slot, seconds, self._group)
        job = WorkerJob(store, len(others) + 1, request)
        job.avoid = tuple(dict.fromkeys(node.name.partition("+")[0] for node in members.nodes))
        files = job.files(self._runner.job_script(job, site))
        if not transfer.install(store.host, job.attempt.folder, files):
            raise ClusterError(f"another `scale` is changing {plan.name}", hint="call it again")
        try:
            allocation = self._runner.start_job(job)
        except RequestError:
            job.discard()
            raise
        job.save_allocation(allocation)
        if plan.queued:
            log.info("Submitted job %s", allocation.job)
        if store.read_state().outcome:  # the head may have looked for such jobs a moment ago
            self._runner.cancel(job)

    def withdraw(self, count: int, members: Members) -> list[str]:
        unwanted: list[str] = []
        for job, ids in reversed(self._pending_jobs(members)):
            going = ids[len(ids) - min(count, len(ids)) :]
            count -= len(going)
            if not going or job.read_state().started:
                unwanted += going
                continue
            # A job cannot be made smaller while it waits, so a smaller one replaces it.
            job.set_outcome_if_unset(Outcome("stopped", 0))
            self._runner.cancel(job)
            job.discard()
            if len(ids) > len(going):
                self.add(len(ids) - len(going), members)
        return unwanted

    def pending_reason(self, members: Members) -> str:
        return self.poll_worker_jobs(members)

    def poll_worker_jobs(self, members: Members) -> str:
        reason = ""
        for job, _ in pending_jobs(self._store, members):
            with suppress(SchedulerError, OSError):
                polled = self._runner.poll(job)
                if polled.state == "queued" and not reason:
                    reason = _why_it_waits(job, polled)
                if polled.unschedulable or (polled.state == "ended" and job.allocation()):
                    message = f"their job: {polled.end_reason or polled.reason or 'it has ended'}"
                    job.set_outcome_if_unset(Outcome("failed", FAILURE_CODE, message=message))
                    self._runner.cancel(job)
        return reason

    def has_released(self, ids: list[str], members: Members) -> bool:
        store = self._store
        live = {node.id for node in members.nodes}
        emptied = [job for job in worker_jobs_of(store) if live.isdisjoint(job.ids)]
        ending = [job for job in emptied if set(job.ids) & set(ids)]
        if not all(job.read_state().finished for job in ending):
            return False
        # The other nodes are given back one by one. A job's first host runs its script, and so
        # stays for as long as the job has other nodes.
        in_ending_job = {node_id for job in ending for node_id in job.ids}
        single = [each for each in ids if each not in in_ending_job and not each.endswith(".0")]
        answers = store.read_files(*(store.node_folder(each) / "released" for each in single))
        for answer in answers:
            refusal = (answer or b"").decode(errors="replace").strip()
            if refusal and refusal not in self._warned_of:
                self._warned_of.add(refusal)
                log.warning("the scheduler keeps a drained node until its job ends: %s", refusal)
        return None not in answers

    def node_ids(self) -> dict[str, str]:
        ids: dict[str, str] = {}
        for job in worker_jobs_of(self._store):
            if not job.read_state().started:
                continue
            ids.update(zip(job.node_names(), job.ids, strict=True))
        return ids

    def await_stopped(self) -> None:
        # They notice the head's end by themselves, and may still be cleaning up.
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        for job in worker_jobs_of(self._store):
            state = job.read_state()
            if not state.started or state.finished:
                continue
            with suppress(SchedulerError):  # one that was killed never says that it has finished
                if self._runner.poll(job).state == "ended":
                    continue
            while not job.read_state().finished:
                if time.monotonic() > deadline:
                    self._runner.cancel(job, force=True)
                    break
                time.sleep(0.1 * job.poll_factor)

    def _seconds_left(self) -> int:
        """The walltime for an added job, so that it ends with the cluster. 0 means no limit."""
        ready = self._store.read_state().ready
        if not (ready and ready.deadline and self._store.plan.queued):
            return 0
        return max(60, int(ready.deadline - time.time()))

    def _pending_jobs(self, members: Members) -> list[tuple[WorkerJob, list[str]]]:
        every = pending_jobs(self._store, members)
        return [(job, ids) for job, ids in every if job.group == self._group]

    def _taken_slots(self, members: Members, jobs: list[WorkerJob]) -> set[int]:
        ids = [node.id for node in members.workers_of(self._group)]
        for _, coming in self._pending_jobs(members):
            ids += coming
        slots = {0} if self._group == UNNAMED_GROUP else set()  # the head's
        for node_id in ids:
            number, _, rank = node_id.rpartition(".")
            first_slot = jobs[int(number) - 1].first_slot if number else 0
            slots.add(first_slot + int(rank))
        return slots

    def _require_devices(self, slots: int) -> None:
        """On this machine, nothing enforces a share of the CPUs or the memory."""
        whole = self._store.plan.resources
        asked = whole.of_group(self._group)
        head_has_its_own = whole.head_job and self._group == UNNAMED_GROUP
        needed = (slots - 1 if head_has_its_own else slots) * asked.gpus
        if needed > len(asked.devices):
            present = counted(len(asked.devices), f"{ACCELERATORS[asked.gpu_vendor].title} GPU")
            whose = " for these nodes" if whole.groups or whole.head_job else ""
            message = f"this machine has {present}{whose}, not {needed}"
            raise RequestError(message, hint="fewer --nodes")

    def _require_fit(self, site: Site, nodes: int) -> None:
        asked = self._store.plan.resources.of_group(self._group)
        options = Options(
            nodes=nodes,
            cpus=asked.cpus,
            gpus=asked.gpus,
            memory=f"{asked.memory // MIB}M",
            partition=asked.partition or None,
        )
        try:
            self._runner.resolve_resources(Request(site, options, self._runner.caps), False)
        except RequestError as error:
            raise RequestError(error.message, detail=error.detail, hint="fewer --nodes") from None


def _why_it_waits(job: WorkerJob, polled: JobState) -> str:
    if not job.request.required:
        return polled.reason
    nodes = counted(job.request.nodes, "node")
    return f"the group {job.group} is queued for {nodes} ({polled.reason or 'no reason given'})"
