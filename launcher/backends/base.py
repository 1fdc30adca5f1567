"""The interface between launcher and one way of starting clusters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from launcher.config.capabilities import Capabilities
from launcher.config.plan import Mount, Plan, Resources
from launcher.config.request import Request
from launcher.errors import ConfigError, SchedulerError
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.state.model import EndReason, Members
from launcher.state.store import ClusterStore, SiteRoot, StoreT

if TYPE_CHECKING:  # these load the builder and requests, which `launcher status` can do without
    import socket

    from launcher.diagnostics.checklist import NamedCheck
    from launcher.diagnostics.context import CheckContext
    from launcher.jobs.endpoint import Endpoint
    from launcher.staging.draft import Draft

# Starts bash code with its arguments on a node, and returns a socket that is its stdin and stdout.
NodeShell = Callable[..., "socket.socket"]
# Raises ClusterError if one of these earlier clusters, which have the new one's name, is live.
NameCheck = Callable[[Iterable[ClusterStore]], None]


@dataclass(frozen=True)
class JobState:
    """What a scheduler says about a job."""

    state: Literal["queued", "running", "ended"]
    reason: str = ""  # the scheduler's own words
    end_reason: EndReason | None = None  # why the scheduler ended it, if it did
    pending_reason: str = ""  # why some of its nodes have not started, though others may have
    expected_start: float | None = None  # of a queued job, in seconds since 1970
    unschedulable: bool = False  # it can never start, so whoever watches it withdraws it
    blocked: bool = False  # it will not start unless an administrator changes something
    failed_node: str = ""  # the node whose failure ended it, if the scheduler names one
    script_killed: bool = False  # the scheduler saw the job script die of SIGKILL
    # Whether the scheduler has a job of this id, and whether that has our unique name.
    found: Literal["ours", "another", "none"] = "ours"


class ForeignJobError(SchedulerError):
    """The scheduler that answers here cannot speak for the job, so nothing follows from it."""

    end_reason: EndReason | None = None  # what the job's own logs say


@dataclass(frozen=True)
class ScalingProgress:
    """What has become of the nodes that `scale` or the autoscaler asked for, in all groups."""

    pending: int = 0
    failures: tuple[str, ...] = ()  # one message for each that will not come


class Scaler(Protocol):
    """Gets more nodes for one group of a running cluster, and gives them back."""

    def pending(self, members: Members) -> int:
        """The number of nodes that were asked for and have not joined yet."""

    def add(self, count: int, members: Members) -> None:
        """Asks for more nodes, and returns without waiting for them."""

    def withdraw(self, count: int, members: Members) -> list[str]:
        """Gives up `count` pending nodes. Returns the ids that the head must turn away."""

    def pending_reason(self, members: Members) -> str:
        """Asks why the pending nodes are not there yet. It may raise ClusterError."""

    def has_released(self, ids: list[str], members: Members) -> bool:
        """Whether the site has taken back these nodes, which have left the cluster."""

    def require_scalable(self) -> None:
        """Raises RequestError if changing the number of nodes would harm the cluster."""
        return

    def progress(self, members: Members) -> ScalingProgress:
        """Reads what the cluster's own state says of added nodes, without asking a scheduler."""
        return ScalingProgress()

    def poll_worker_jobs(self, members: Members) -> str:
        """Records the nodes of any group that will never come. Returns why the others wait."""
        return ""

    def node_ids(self) -> dict[str, str]:
        """The ids of added nodes by name, also of those that the head has never heard from."""
        return {}

    def await_stopped(self) -> None:
        """Waits until the added nodes of an ended cluster have been released."""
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

    def poll(self, store: StoreT) -> JobState:
        """Asks after the job. Silence is a SchedulerError, and never an ended job."""

    def cancel(self, store: StoreT, force: bool = False) -> None:
        """Ends the job. `force` is for one that has outlasted a plain cancel.

        A job that is not known to be the cluster's own is left alone.
        """

    def find(
        self, request: Request, name: str | None, used_before: Sequence[SiteRoot], earlier: bool
    ) -> Sequence[StoreT]:
        """Logs in to the site, and returns its clusters of that name, or all the user's.

        Without `earlier`, it may leave out the runs whose names have been used again.
        """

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

    def schedule_restart(self, store: StoreT, end_reason: EndReason | None) -> bool:
        """Decides for a job that has ended whether another attempt follows it."""
        return False

    def queued_restarts(self, store: StoreT) -> int:
        """How many attempts can still follow the present one."""
        return len(store.later_attempts())

    def withdraw_queued_jobs(self, store: StoreT) -> None:
        """Cancels the restarts and the added nodes that still wait in a queue."""
        return

    def namespace_of(self, plan: Plan) -> str:
        """What --namespace must be to find this cluster."""
        return ""

    def public_dashboard(self, store: StoreT) -> Endpoint | None:
        """A way to the dashboard that the site provides. If there is none, the head relays it."""
        return None

    def shells_in_job(self, request: Request, job_id: str) -> Iterator[NodeShell]:
        """The ways to run bash on the first node of any job of the user's, best first."""
        return iter(())
