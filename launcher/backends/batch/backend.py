"""The base of every backend that runs a job script and keeps its state in a shared folder."""

from __future__ import annotations

import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.backends.base import Backend, ForeignJobError, NameCheck, Scaler
from launcher.backends.batch.scaler import BatchScaler
from launcher.backends.batch.scheduler import BatchJob, Scheduler
from launcher.backends.batch.worker_job import required_jobs
from launcher.config.plan import Mount, Plan
from launcher.config.request import Request
from launcher.errors import ConfigError
from launcher.hosts import host_at
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.sites import Site
from launcher.sites.model import with_rules
from launcher.staging.site_folder import IN_PLACE, SiteFolder, remote_roots
from launcher.state.folder_store import FolderStore, cluster_folder, next_cluster_folder, stores_in
from launcher.state.model import Allocation
from launcher.state.store import SiteRoot, parse_json
from launcher.util import paths

if TYPE_CHECKING:
    from launcher.diagnostics.checklist import NamedCheck
    from launcher.diagnostics.context import CheckContext
    from launcher.staging.draft import Draft


class FolderBackend(Backend[FolderStore]):
    scheduler: Scheduler | None = None

    @abstractmethod
    def header(self, job: BatchJob, site: Site) -> list[str]:
        """The lines of the job script that come before the site's modules and prologue."""

    @abstractmethod
    def fan_out(self, job: BatchJob, script: Path, first_slot: int = 0) -> list[str]:
        """The command that runs `script` on each node; see Scheduler.fan_out."""

    @abstractmethod
    def start_job(self, store: FolderStore) -> Allocation:
        """Starts or queues the one job that `store` stands for."""

    def require_scheduler(self, request: Request) -> None:
        """Raises RequestError if a job cannot be submitted from the request's host."""
        return

    def job_script(self, store: FolderStore, site: Site) -> str:
        job = BatchJob.of(store)
        set_up = list(filter(None, (site.load_modules_command(), site.prologue.strip("\n"))))
        if set_up:
            watchdog = shlex.join(
                ["bash", str(job.runtime_script("job/watch-set-up.sh")), str(job.folder)]
            )
            set_up.insert(0, f"{watchdog} $$ & disown")
        start = ["exec", "bash", str(job.runtime_script("job/job.sh")), str(job.folder)]
        fan_out = self.fan_out(job, job.runtime_script("node/node.sh"), store.first_slot)
        last = f"{shlex.join(start)} \\\n  {shlex.join(fan_out)}\n"
        return "\n".join(["#!/bin/bash", *self.header(job, site), "", *set_up, last])

    def parse_mount(self, request: Request, text: str) -> Mount:
        text = text.removeprefix(IN_PLACE)
        match = re.fullmatch(r"([^:\0\n]+)(?::(/[^:\0\n]+))?(?::(ro|rw))?", text)
        if not match:
            hint = "--mount SOURCE:/TARGET, or with :ro"
            raise ConfigError(f"{text!r} is not a mount", hint=hint)
        if request.host.ssh and not match[1].startswith("/"):
            hint = "its whole path there"
            raise ConfigError(f"--mount {text}: the source is at the site", hint=hint)
        # Links are not resolved, since the source may exist on the nodes alone.
        source = os.path.abspath(paths.expand_user(match[1]))
        return Mount(source, match[2] or source, read_only=match[3] == "ro")

    def render(self, draft: Draft) -> str:
        request = draft.request
        root = SiteFolder.of(request).dry_run_path()
        if request.host.ssh:
            folder = cluster_folder(root, draft.plan.name, 1)
        else:
            folder = next_cluster_folder(SiteRoot(request.host, root), draft.plan.name)
        store = FolderStore(folder, plan=draft.plan)
        scripts = [self.job_script(store, request.site)]
        for job in required_jobs(store):
            title = f"# The job of the group {job.group}, which starts once the head's has:"
            scripts.append(f"{title}\n{self.job_script(job, request.site)}")
        return "\n".join(scripts)

    def create(self, draft: Draft, require_free_name: NameCheck) -> FolderStore:
        from launcher.backends.batch.creation import create_folder  # it loads the builder

        self.require_scheduler(draft.request)
        site = draft.request.site
        settings: Mapping[str, str | int] = {}
        if self.scheduler and self.caps.queued:
            settings = self.scheduler.shell_settings(site)
        return create_folder(draft, require_free_name, self.job_script, settings, self.scheduler)

    def submit(self, store: FolderStore) -> None:
        allocation = self.start_job(store)
        if not store.allocation():
            store.save_allocation(allocation)

    def find(
        self, request: Request, name: str | None, used_before: Sequence[SiteRoot], earlier: bool
    ) -> list[FolderStore]:
        roots = remote_roots(request, used_before)
        return [store for root in roots for store in stores_in(root, name, earlier)]

    def open(self, plan: Plan, ssh: str, folder: str) -> FolderStore:
        return FolderStore(Path(folder), host_at(ssh), plan)

    def saved_profile(self, store: FolderStore) -> Site | None:
        """The site's profile as it was when the cluster was started."""
        tables = {self.scheduler.name: self.scheduler.Rules} if self.scheduler else {}
        return parse_json(store.read_cached(store.profile_file)[0], with_rules(tables))

    def require_own_scheduler(self, store: FolderStore) -> None:
        """Raises ForeignJobError unless the scheduler that answers is the one that took the job."""
        assert self.scheduler
        title = self.scheduler.title
        recorded = store.plan.scheduler
        site = self.saved_profile(store)
        if not recorded or not site:
            raise ForeignJobError(
                f"this {title} does not know its job, and its record names no scheduler"
            )
        answering = self.scheduler.identify(store.host, site)
        if answering != recorded:
            raise ForeignJobError(f"its job belongs to {title} {recorded}, and this is {answering}")

    def scaler(self, store: FolderStore, group: str = UNNAMED_GROUP) -> Scaler:
        return BatchScaler(store, self, group)

    def checks(self, context: CheckContext) -> Iterator[NamedCheck]:
        from launcher.backends.batch.checks import site_checks  # it loads the builder

        return site_checks(context, self.scheduler)
