"""All that a batch scheduler has to provide. docs/architecture.md shows how to write one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from launcher.backends.base import JobState, NodeShell
from launcher.backends.fitting import fit
from launcher.config.capabilities import Capabilities
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import ConfigError, RequestError
from launcher.hosts import CommandResult, Host
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.sites import Site
from launcher.state.folder_store import FolderStore

if TYPE_CHECKING:
    from launcher.diagnostics.checklist import NamedCheck
    from launcher.diagnostics.context import CheckContext
    from launcher.sites.detected import DetectedSite


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """One job: a cluster's attempt, some nodes of a group, or the probe of `doctor`."""

    host: Host  # where the scheduler's commands are run; the paths below are on it too
    plan: Plan  # its `job_name` is unique to this job
    script: Path
    log: Path  # where the script's output must go
    folder: Path  # the job's own, which each node's script gets as its first argument
    runtime: Path  # has the files of scripts/
    submission: Path  # a folder that keeps the submit command's answer
    variables: Path  # free for the caller's variables, if the scheduler passes on none
    after: Sequence[str] = ()  # the jobs that must have ended before this one starts
    after_start: str = ""  # a job that must have started before this one does
    group: str = UNNAMED_GROUP  # of its workers
    avoid: Sequence[str] = ()  # hosts that it should not be given, if there are others

    @classmethod
    def of(cls, store: FolderStore) -> BatchJob:
        """The job of a store's present attempt."""
        return cls(
            host=store.host,
            plan=store.job_plan,
            script=store.script,
            log=store.attempt.job_log,
            folder=store.attempt.folder,
            runtime=store.runtime,
            submission=store.submission,
            variables=store.variables,
            group=store.group,
            avoid=store.avoid,
        )

    def runtime_script(self, name: str) -> Path:
        """The job's own copy of a file of scripts/, such as `job/job.sh`."""
        return self.runtime / (name if self.plan.has_script_folders else Path(name).name)

    def submit_once(self, argv: Sequence[str], without: str = "") -> CommandResult:
        """Runs `argv` and then the script's path as one command, at most once.

        A call that is repeated after a broken connection gets the first one's answer. The
        command does not see the environment variables whose names match `without`.
        """
        once = ["bash", str(self.runtime_script("site/once.sh")), str(self.submission)]
        return self.host.run([*once, *argv, self.script], without=without, timeout=140)


class NoRules(msgspec.Struct, frozen=True):
    """The table of a scheduler that has no settings."""


class InAllocation(Protocol):
    """How to run a cluster inside a job that the user already holds, and that stays theirs."""

    def enclosing_job_id(self) -> str:
        """The id of the job that this process runs in. It is empty outside any job."""

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources:
        """The part of the enclosing job that the request asks for."""

    def environment(self) -> Mapping[str, str]:
        """The environment variables with which the job script is started."""

    def poll(self, store: FolderStore, is_running: bool | None) -> JobState:
        """`is_running` is None if the job script is on a host whose processes cannot be seen."""

    def cancel(self, store: FolderStore) -> None:
        """Ends the cluster's processes, and not the job."""


class Scheduler(Protocol):
    """A batch scheduler. Subclass it, and write the methods that have no code here."""

    name: str  # as in a profile's `backend`; also the name of its table in a profile
    title: str  # for messages
    submit_program: str
    job_id_pattern: str  # its first group finds the id in what `submit_program` prints
    hooks: Path  # its bash functions; scripts/schedulers/hooks.sh lists them
    profile: Path | None = None  # a site profile to offer under its file's name
    Rules: type[msgspec.Struct] = NoRules  # its table in a profile; each field needs a default
    in_allocation: InAllocation | None = None
    # Which of qos, constraint, reservation and directives its header takes from `plan.resources`.
    options: frozenset[str] = frozenset()
    ssh_job_variable: str = ""  # see Capabilities for these three
    end_time_variable: str = ""
    step_variables: str = ""

    def header(self, job: BatchJob, site: Site) -> list[str]:
        """The lines of the job script that follow its first: the directives, above all."""

    def fan_out(self, job: BatchJob, script: Path) -> list[str]:
        """The command that runs `bash SCRIPT FOLDER RANK HOSTNAME` on each node, and waits.

        FOLDER is `job.folder`. Rank 0 must be on the host that runs the job script.
        """

    def submit(self, job: BatchJob) -> None:
        """Queues the job through `job.submit_once`. Raises RequestError if it is refused.

        If the answer is unclear, it returns, and the job is looked for by its name.
        """

    def find_by_name(self, job: BatchJob) -> str:
        """The id of the user's job that has this one's name, or else an empty string."""

    def poll(self, job: BatchJob, job_id: str) -> JobState:
        """The job's state. Raises SchedulerError if the scheduler does not answer.

        If there is no such job, or `job_id` is empty, the state is `ended` and `found` is `none`.
        If the job of that id has another name, `found` is `another`.
        """

    def cancel(self, job: BatchJob, job_id: str, force: bool) -> None:
        """Ends the job. One that has ended already is no error."""

    def identify(self, host: Host, site: Site) -> str:
        """Names the cluster that takes jobs from `host`, as no other cluster would be named.

        Clusters can share their files and repeat each other's job ids. So a job that the
        scheduler does not know has ended only if this is the name that was saved with it.
        """

    def resolve_resources(self, request: Request) -> Resources:
        """Raises RequestError or ConfigError for a request that the site cannot meet."""
        asked = fit(request)
        if asked.gpu_type:
            hint = f"--gpus {asked.gpus}, with the --partition that has it"
            raise RequestError(f"{self.title} cannot be asked for a model of GPU", hint=hint)
        return asked

    def detect(self, host: Host) -> DetectedSite:
        """For `sites --detect`: the partitions and nodes of the cluster that `host` belongs to."""
        raise ConfigError(f"a profile cannot be detected for {self.title}", hint="write one")

    def confirm(self, job: BatchJob, job_id: str) -> JobState | None:
        """For a scheduler that takes impossible jobs: its first word on one just submitted."""
        return None

    def shell_settings(self, site: Site) -> Mapping[str, str | int]:
        """Shell variables that its hooks need."""
        return {}

    def shells_in_job(self, host: Host, site: Site, job_id: str) -> Iterator[NodeShell]:
        """The ways to run bash on the first node of any running job, for `dashboard --job`."""
        return iter(())

    def service_checks(self, context: CheckContext) -> Iterator[NamedCheck]:
        """For `doctor`: whether the scheduler answers. Name that check `scheduler`."""
        return iter(())

    def request_checks(self, context: CheckContext) -> Iterator[NamedCheck]:
        """For `doctor`: whether it would take the job. Name the decisive check `header`."""
        return iter(())

    def fix_for_refusal(self, error_text: str) -> str:
        """For `doctor`: what to change when the scheduler refuses a job with these words."""
        return "`launcher up --dry-run` shows the header"


def capabilities_of(scheduler: Scheduler, queued: bool) -> Capabilities:
    return Capabilities(
        queued=queued,
        submit_program=scheduler.submit_program,
        options=scheduler.options | {"after"},
        hooks=scheduler.hooks,
        ssh_job_variable=scheduler.ssh_job_variable,
        end_time_variable=scheduler.end_time_variable,
        step_variables=scheduler.step_variables,
    )
