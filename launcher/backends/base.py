"""The interface between launcher and one way of starting clusters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, Protocol

from launcher.config.capabilities import Capabilities
from launcher.config.plan import Mount, Plan, Resources, Revision
from launcher.config.request import Request
from launcher.errors import ConfigError, SchedulerError
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.node.protocol.folders import JobFolder
from launcher.node.protocol.further_jobs import FurtherJob, Progress
from launcher.node.protocol.restarts import EndReason
from launcher.state.model import AttemptState, Members
from launcher.state.store import ClusterStore, SiteRoot, StoreT, Wanted

if TYPE_CHECKING:  # these load the builder and requests, which `launcher status` can do without
    import socket

    from launcher.build.artifact import Artifact
    from launcher.diagnostics.checklist import NamedCheck
    from launcher.diagnostics.context import CheckContext
    from launcher.jobs.endpoint import Endpoint
    from launcher.sites import Site
    from launcher.staging.draft import Draft
    from launcher.staging.snapshot import Snapshot

# Starts bash code with its arguments on a node, and returns a socket that is its stdin and stdout.
NodeShell = Callable[..., "socket.socket"]
# Raises ClusterError if one of these earlier clusters, which have the new one's name, is live.
NameCheck = Callable[[Iterable[ClusterStore]], None]


@dataclass(frozen=True)
class Job(Generic[StoreT]):
    """One of a cluster's jobs, with what its files said before anybody asked about it."""

    store: StoreT  # of the attempt that it belongs to
    record: AttemptState
    further: FurtherJob | None = None  # unless it is the head's

    @classmethod
    def of(cls, store: StoreT, progress: Progress | None = None) -> Job[StoreT]:
        """The job of the store's attempt, or the further job that `progress` is about."""
        if not progress:
            return cls(store, store.read_state())
        record = AttemptState(
            started=progress.started,
            signalled=progress.signalled,
            outcome=progress.outcome,
            finished=progress.finished,
        )
        return cls(store, record, progress.job)

    @property
    def folder(self) -> JobFolder:
        return self.further.folder if self.further else self.store.attempt


@dataclass(frozen=True)
class JobState:
    """What a scheduler says about a job.

    A job that it lacks has `ended` only if it was known to be submitted before the question.
    Otherwise it is `unsubmitted`. It is `unknown` if the scheduler cannot speak for it.
    """

    state: Literal["unsubmitted", "queued", "running", "ended", "unknown"]
    reason: str = ""  # the scheduler's own words
    job_id: str = ""
    name: str = ""
    summary: str = ""  # lines on how it ended, for `Scheduler.end_reasons` to match
    end_reason: EndReason | None = None  # why the scheduler ended it, if it did
    pending_reason: str = ""  # why some of its nodes have not started, though others may have
    expected_start: float | None = None  # of a queued job, in seconds since 1970
    unschedulable: bool = False  # it can never start, so whoever watches it withdraws it
    blocked: bool = False  # it will not start unless an administrator changes something
    failed_node: str = ""  # the node whose failure ended it, if the scheduler names one
    script_killed: bool = False  # the scheduler saw the job script die of SIGKILL
    is_foreign: bool = False  # the scheduler that answers here is not the one that took it
    stranded_head: str = ""  # a head on a dead node, which only a client can have replaced
    holds_drained_nodes: bool = False  # which only a client can give back

    @classmethod
    def unknown(cls, error: SchedulerError, is_foreign: bool = False) -> JobState:
        return cls("unknown", f"{error.message}: {error.detail}".strip(": "), is_foreign=is_foreign)


class ScaledMeanwhile(Exception):
    """The number of nodes has changed since it was read, so `scale` must count again."""


class Scaler(Protocol):
    """Gets more nodes for one group of a running cluster, and gives them back.

    `add` and `withdraw` act on what `pending` has read, or raise ScaledMeanwhile.
    """

    def pending(self, members: Members) -> int:
        """The number of nodes that were asked for and have not joined yet."""

    def add(self, count: int, members: Members) -> None:
        """Asks for more nodes, and returns without waiting for them."""

    def withdraw(self, count: int, members: Members) -> list[str]:
        """Gives up `count` pending nodes. Returns the ids that the head must turn away."""

    def has_released(self, ids: list[str], members: Members) -> bool:
        """Whether the site has taken back these nodes, which have left the cluster."""

    def follow_pending(self, members: Members) -> str:
        """Sees to the pending nodes. Returns why they wait, if the cluster's status cannot say.

        It may raise ClusterError.
        """
        return ""

    def require_scalable(self) -> None:
        """Raises RequestError if changing the number of nodes would harm the cluster."""
        return


class Backend(Protocol[StoreT]):
    """One way to start clusters. A batch scheduler needs only `batch.scheduler.Scheduler`."""

    name: str  # stored in each plan, so it must never change
    caps: Capabilities

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources:
        """What the request comes to at this site. It is called for each shape of node.

        Raises RequestError, with options that would work, if the site cannot meet it.
        """

    def parse_mount(self, request: Request, text: str) -> Mount:
        """Reads one --mount."""

    def render(self, draft: Draft) -> str:
        """The job script or the manifests, for --dry-run. It contacts nothing."""

    def create(self, draft: Draft, require_free_name: NameCheck) -> StoreT:
        """Builds and sends what is missing, and saves the plan at the site. Nothing runs yet."""

    def submit(self, store: StoreT) -> None:
        """Starts or queues the cluster. A RequestError means that no job was made."""

    def poll(self, jobs: Sequence[Job[StoreT]]) -> list[JobState]:
        """Asks about jobs of one site, in one query if it can. It changes nothing."""

    def cancel(self, jobs: Sequence[Job[StoreT]], force: bool = False) -> None:
        """Ends the jobs, in this order. `force` is for those that have outlasted a plain cancel.

        A job that is not known to be the cluster's own is left alone. Raises SchedulerError if
        the scheduler does not answer.
        """

    def find(
        self, request: Request, wanted: Wanted, used_before: Sequence[SiteRoot]
    ) -> Sequence[StoreT]:
        """Logs in to the site, and returns the user's clusters: those wanted, or more."""

    def open(self, plan: Plan, ssh: str, folder: str) -> StoreT:
        """The store of a cluster in this machine's index. It contacts nothing."""

    def scaler(self, store: StoreT, group: str = UNNAMED_GROUP) -> Scaler: ...

    def checks(self, context: CheckContext) -> Iterator[NamedCheck]:
        """The checks of `doctor`, in order. Each one is run before the next is asked for."""

    def fit_together(self, request: Request, asked: Resources) -> Resources:
        """Checks or completes what depends on all of a cluster's groups at once."""
        return asked

    def validate(self, draft: Draft) -> None:
        """Refuses what is sure to fail, without contacting anything."""
        return

    def admin_setup(self, request: Request) -> str:
        """What an administrator must apply once, for users with few rights. It contacts nothing."""
        hint = "--site openshift or --site kubernetes"
        raise ConfigError(f"{request.site.name} needs no setup by an admin", hint=hint)

    def enclosing_job_id(self) -> str:
        """The id of the job that this process runs in, if it is one of this backend's."""
        return ""

    def queued_restarts(self, store: StoreT) -> int:
        """How many attempts can still follow the store's."""
        return len(store.later_attempts())

    def other_jobs(self, store: StoreT) -> list[Job[StoreT]]:
        """The further jobs and the restarts that have not finished, in the order to cancel them."""
        return []

    def can_update_in_queue(self, store: StoreT) -> bool:
        """Whether a cluster that has not started waits where its inputs can still be replaced."""
        return store.plan.queued

    def replace_inputs(
        self, store: StoreT, revision: Revision, snapshot: Snapshot | None, image: Artifact | None
    ) -> bool:
        """Updates such a cluster, if its nodes share no files. Returns False if it is too late."""
        return False

    def release(self, store: StoreT) -> None:
        """Removes what a cluster that has ended no longer needs, besides its jobs."""
        return

    def replace_head(self, store: StoreT, name: str) -> None:
        """Makes way for the head that takes over from a `JobState.stranded_head`."""
        return

    def release_drained_nodes(self, store: StoreT) -> None:
        return

    def withdraw_queued_jobs(self, store: StoreT) -> None:
        """Cancels the restarts and the further jobs that still wait in a queue."""
        self.cancel([job for job in self.other_jobs(store) if not job.record.started])

    def saved_profile(self, store: StoreT) -> Site | None:
        """The site's profile as it was when the cluster was started, if that was saved."""
        return None

    def namespace_of(self, plan: Plan) -> str:
        """What --namespace must be to find this cluster."""
        return ""

    def public_dashboard(self, store: StoreT) -> Endpoint | None:
        """A way to the dashboard that the site provides. If there is none, the head relays it."""
        return None

    def shells_in_job(self, request: Request, job_id: str) -> Iterator[NodeShell]:
        """The ways to run bash on the first node of any job of the user's, best first."""
        return iter(())
