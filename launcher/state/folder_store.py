"""A cluster's state as a folder on its site's shared file system."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from launcher.config.plan import VERSION, Plan
from launcher.errors import ClusterError
from launcher.hosts import HERE, Host, node_behind
from launcher.node.protocol.attempt import Attempt, Outcome
from launcher.node.protocol.constants import HEAD_GROUP, UNNAMED_GROUP
from launcher.node.protocol.groups import GroupJob, group_jobs
from launcher.state.head_client import Route
from launcher.state.model import Allocation, AttemptState, Secrets
from launcher.state.salvage import salvaged_plan
from launcher.state.store import ClusterStore, Period, SiteRoot, parse_json
from launcher.util import paths
from launcher.util.files import parse_versioned
from launcher.util.progress import log

_CLUSTERS = "clusters"
RAY_LOGS = "ray"  # the copy of Ray's logs, in a node's folder


class FolderStore(ClusterStore):
    """The folder ROOT/clusters/NAME/N. N counts the uses of the name, so old results stay put."""

    group = UNNAMED_GROUP  # of this job's workers
    first_slot = 0  # on one host: the place of this job's first node in that group
    avoid: tuple[str, ...] = ()  # hosts that this job should not be given

    def __init__(self, folder: Path, host: Host = HERE, plan: Plan | None = None) -> None:
        """The plan is read from the folder when it is first needed, unless it is given."""
        self.host = host
        self.ssh = host.ssh
        self.poll_factor = host.poll_factor
        self.runtime = folder / "runtime"
        self._plan = plan
        self.ended_worker_jobs: dict[int, AttemptState] = {}  # an autoscaler can leave hundreds
        super().__init__(folder, working_copy=folder / "workdir")

    @property
    def plan(self) -> Plan:
        if not self._plan:
            data = self.read_cached(self.attempt.plan)[0] or b""
            if not parse_json(data, dict[str, Any]):
                self._plan = salvaged_plan(self.host, self.folder)
            if self._plan:
                log.warning("%s is damaged, so some details are unknown", self.attempt.plan)
            else:
                self._plan = parse_versioned(data, str(self.attempt.plan), Plan, VERSION)
        return self._plan

    @property
    def job_plan(self) -> Plan:
        """The plan as this one job is to carry it out. Each job has a name of its own."""
        suffix = f".{self.attempt_number}" if self.attempt_number > 1 else ""
        resources = self.plan.resources.of_group(HEAD_GROUP)
        return replace(self.plan, job_name=self.plan.job_name + suffix, resources=resources)

    @property
    def group_jobs(self) -> list[GroupJob]:
        """The jobs that bring those of this attempt's first nodes that the head's job does not."""
        return group_jobs(msgspec.to_builtins(self.plan.resources), self.attempt_number)

    @property
    def location(self) -> str:
        return str(self.folder)

    @property
    def name_slot(self) -> tuple[str, str]:
        return self.ssh, str(self.folder.parent)

    @property
    def run_number(self) -> int:
        return int(self.folder.name) if self.folder.name.isdecimal() else 0

    @property
    def site_root(self) -> SiteRoot:
        return SiteRoot(self.host, self.folder.parents[2])

    @property
    def profile_file(self) -> Path:
        """The site's profile as it was at `up`."""
        return self.folder / "site.json"

    def job_ids(self) -> list[str]:
        attempts = [self.at_attempt(1), *self.at_attempt(1).later_attempts()]
        own = [attempt._allocation_file for attempt in attempts]
        worker_jobs = self.host.glob(self.folder / "added", "*", awaited_in=self.folder)
        added = [folder / "allocation.id" for folder in worker_jobs]
        contents = self.read_cached(*own, *added)
        allocations = (parse_json(data, Allocation) for data in contents[: len(own)])
        ids = [allocation.job for allocation in allocations if allocation]
        for line in filter(None, contents[len(own) :]):
            ids += line.decode(errors="replace").split()[:1]
        return list(dict.fromkeys(filter(None, ids)))

    def read_period(self, is_over: bool) -> Period | None:
        attempt = self.attempt
        head = attempt.node(0)
        # A job that is killed leaves no `finished`, so its last write has to stand in for that.
        written = [attempt.stdout, attempt.stderr, attempt.job_log, head / "log"]
        written += [head / RAY_LOGS / name for name in ("debug_state.txt", "raylet.out")]
        files = self.host.stat(attempt.started, attempt.finished, *written, awaited_in=self.folder)
        if attempt.started not in files:
            return None
        start = files[attempt.started].modified
        if not is_over:
            return Period(start, None)
        if attempt.finished in files:
            return Period(start, files[attempt.finished].modified)
        return Period(start, max(file.modified for file in files.values()))

    def secrets(self) -> Secrets:
        found = parse_json(self.read_cached(self.attempt.secrets)[0], Secrets)
        if not found:
            raise ClusterError(f"cannot read {self.attempt.secrets}")
        return found

    def read_files(self, *files: Path) -> list[bytes | None]:
        return self.host.read(*files, awaited_in=self.folder)

    def write_file(self, file: Path, data: bytes) -> None:
        self.host.write(file, data)

    def read_log(self, file: Path, offset: int, limit: int) -> bytes:
        return self.host.read_from(file, offset, limit)

    def job_log(self, attempt: Attempt) -> Path:
        return attempt.job_log

    def job_log_tail(self, lines: int) -> str:
        return self.host.tail(self.attempt.job_log, lines)

    def set_outcome_if_unset(self, outcome: Outcome) -> None:
        functions = (paths.shipped("scripts") / "lib/outcome.sh").read_text()
        rank = "-" if outcome.rank is None else outcome.rank
        words = (outcome.kind, outcome.phase, rank, outcome.message, outcome.code)
        self.host.check_output(f'{functions}\nclaim_outcome "$@"', self.attempt.folder, *words)

    def request_stop(self) -> None:
        # This attempt may be ending by itself just now, and then the next one must not start.
        for later in self.later_attempts()[:1]:
            later.set_outcome_if_unset(Outcome("stopped", 0))
        super().request_stop()

    def save_allocation(self, allocation: Allocation) -> None:
        if self.plan.queued:
            # The job script cancels queued jobs by this plain copy of their id and name.
            line = f"{allocation.job} {self.job_plan.job_name}\n"
            self.write_file(self._allocation_file.with_suffix(".id"), line.encode())
        super().save_allocation(allocation)

    def renew_lease(self) -> None:
        self.host.check_output('touch -c "$1"', self.attempt.lease)

    def head_route(self, job_variable: str = "") -> Route:
        plan = self.plan
        state = self.read_state()
        name = f"the head of {plan.name}"
        if not state.head:
            raise ClusterError(f"cannot reach {name}", detail="it has not started")
        dials = self.host.dials()
        hint = ""
        if not plan.node_ssh:
            hint = (
                "run this where connections to the compute nodes are allowed; or, if ssh to them "
                "is, set `node_ssh = true` in the site profile"
            )
        elif state.allocation:
            node = self.node_names()[0] + plan.node_domain
            variables = {job_variable: state.allocation.job} if job_variable else {}
            dials.append(node_behind(self.host, node, variables).dials()[-1])
        return Route(name, state.head, self.secrets().key, dials, hint)

    def shell(self) -> Host:
        return self.host

    def without_deadline(self) -> AbstractContextManager[None]:
        return self.host.without_deadline()

    def discard(self) -> None:
        # The folder above stays if it holds earlier uses of the name.
        self.host.shell('rm -rf "$1"; rmdir "${1%/*}"', self.folder)

    def _select_attempt(self, number: int) -> None:
        super()._select_attempt(number)
        jobs = self.folder / "allocations"
        self.script = self.folder / "job.sh" if number == 1 else jobs / f"{number}.sh"
        self.submission = jobs / f"{number}.submit"  # keeps the scheduler's answer
        self.variables = jobs / f"{number}.variables"  # for a scheduler that passes on none

    def first_node_folders(self) -> list[Path]:
        folders = [self.attempt.node(rank) for rank in range(self.job_plan.resources.nodes)]
        for job in self.group_jobs:
            folders += map(self.attempt.added(job.number).node, range(len(job.group.ranks)))
        return folders


def stores_in(root: SiteRoot, name: str | None = None, earlier: bool = False) -> list[FolderStore]:
    """The latest cluster of each name in a site's folder, or of just one name.

    With `earlier`, the runs that came before those are returned too.
    """
    plans = root.host.glob(root.path / _CLUSTERS, f"{name or '*'}/*/plan.json")
    uses = [plan.parent for plan in plans if plan.parent.name.isdecimal()]
    uses.sort(key=lambda folder: int(folder.name))
    latest = {folder.parent: folder for folder in uses}
    return [FolderStore(folder, root.host) for folder in (uses if earlier else latest.values())]


def cluster_folder(root: Path, name: str, use: int) -> Path:
    return root / _CLUSTERS / name / str(use)


def next_cluster_folder(root: SiteRoot, name: str) -> Path:
    """The folder that the next cluster of this name gets."""
    folders = root.host.glob(root.path / _CLUSTERS / name, "*")
    uses = [int(folder.name) for folder in folders if folder.name.isdecimal()]
    return cluster_folder(root.path, name, max(uses, default=0) + 1)
