"""The client's way to the scheduler for further jobs, and the templates for the head's."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Sequence
from typing import Protocol

from launcher.backends.base import Job, JobState
from launcher.backends.batch.scheduler import BatchJob, Scheduler
from launcher.config.capabilities import Capabilities
from launcher.config.plan import Resources, groups_in
from launcher.config.request import Request
from launcher.node.protocol.further_jobs import FurtherJob, JobRequest, JobRunner
from launcher.node.protocol.schema import GroupTemplates, JobTemplates
from launcher.sites import Site
from launcher.staging.shell_code import shell_settings
from launcher.state.folder_store import FolderStore
from launcher.state.model import Allocation
from launcher.util.files import encode_json
from launcher.util.progress import log

_MOST_NODES_IN_A_JOB = 64


class JobBackend(Protocol):
    """The part of FolderBackend that its helpers use."""

    caps: Capabilities
    scheduler: Scheduler | None

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources: ...
    def saved_profile(self, store: FolderStore) -> Site | None: ...
    def job_script(self, job: BatchJob, site: Site) -> str: ...
    def submit_script(self, job: BatchJob) -> str: ...
    def start_job(self, job: BatchJob) -> Allocation: ...
    def poll(self, jobs: Sequence[Job[FolderStore]]) -> list[JobState]: ...
    def cancel(self, jobs: Sequence[Job[FolderStore]], force: bool = False) -> None: ...


@dataclasses.dataclass(frozen=True)
class ClientRunner(JobRunner):
    backend: JobBackend
    store: FolderStore
    site: Site

    def scripts_of(self, job: FurtherJob) -> dict[str, bytes]:
        batch_job = BatchJob.of(self.store, job)
        return {
            job.folder.script.name: os.fsencode(self.backend.job_script(batch_job, self.site)),
            "size.env": shell_settings(**node_size(batch_job.plan.resources)).encode(),
        }

    def submit(self, job: FurtherJob, avoid: list[str]) -> None:
        batch_job = dataclasses.replace(BatchJob.of(self.store, job), avoid=avoid)
        allocation = self.backend.start_job(batch_job)
        self.store.save_allocation(allocation, job.folder)
        if self.store.plan.queued:
            log.info("Submitted job %s", allocation.job)

    def cancel(self, job: FurtherJob) -> None:
        self.backend.cancel([Job.of(self.store, self.store.read_job(job))])

    def templates(self) -> bytes:
        """Returns templates.json, since the head has no launcher to render its scripts."""
        plan = self.store.plan
        scheduler = self.backend.scheduler
        # These stand for values that are known later. No path or directive holds them by chance.
        number, first, seconds, avoid = (10**17 + secrets.randbelow(10**17) for _ in range(4))
        folder = self.store.cluster.further_job(number)
        groups: dict[str, GroupTemplates] = {}
        for group in groups_in(plan.resources)[1:]:
            asked = plan.resources.of_group(group.name)
            limit = self.site.partition(asked.partition).max_nodes
            # With no queue to spare, each node is a job, and so can take any free slot.
            most = min(limit or _MOST_NODES_IN_A_JOB, _MOST_NODES_IN_A_JOB) if plan.queued else 1
            request = JobRequest(1, 1, first, asked.time or 0, group.name)
            # A header can depend on the number of nodes in any way, so each has its script.
            counts = range(1, min(group.most, most) + 1)
            jobs = (FurtherJob(folder, request._replace(nodes=count)) for count in counts)
            job = BatchJob.of(self.store, FurtherJob(folder, request))
            job = dataclasses.replace(job, avoid=[str(avoid)], seconds=seconds)
            groups[group.name] = {
                "scripts": [os.fsdecode(self.scripts_of(each)["job.sh"]) for each in jobs],
                "size": shell_settings(**node_size(asked)),
                "submit": self.backend.submit_script(job),
            }
        values = {"number": number, "first": first, "time": seconds, "avoid": avoid}
        templates: JobTemplates = {
            "placeholders": {key: str(value) for key, value in values.items()},
            "groups": groups,
            "job_id_pattern": scheduler.job_id_pattern if scheduler else "(?!)",
            "never_starts": dict(scheduler.never_starts) if scheduler else {},
            "size_limits": scheduler.size_limits if scheduler else "",
            "user_limits": scheduler.user_limits if scheduler else "",
        }
        return encode_json(templates)


def node_size(asked: Resources) -> dict[str, int]:
    """Returns the shell variables that tell a job's nodes how large they are."""
    return {"gpus": asked.gpus, "memory_kb": asked.memory // 1024}
