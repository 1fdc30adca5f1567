"""A plan: everything about a cluster that was settled before it was submitted."""

from __future__ import annotations

import msgspec

from launcher.sites.model import WorkspaceRules
from launcher.util.units import counted, show_size, show_time

VERSION = 1


class Share(msgspec.Struct, frozen=True):
    cpus: int
    gpus: int
    memory: int


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """CPUs, GPUs and memory (bytes) are for each node. The time is in seconds."""

    nodes: int
    cpus: int
    gpus: int
    memory: int
    time: int | None
    partition: str = ""
    account: str = ""
    gpu_model: str = ""
    gpu_vendor: str = "nvidia"
    devices: tuple[str, ...] = ()  # this machine's GPUs, where no scheduler hands them out
    within: str = ""  # the job whose allocation this is a part of
    head: Share | None = None  # if it differs from the workers

    def __str__(self) -> str:
        def amounts(nodes: int, each: Share | Resources = self) -> str:
            gpus = f"{counted(nodes * each.gpus, 'GPU')}, " if each.gpus else ""
            return f"{counted(nodes * each.cpus, 'CPU')}, {gpus}{show_size(nodes * each.memory)}"

        text = f"{counted(self.nodes, 'node')} with {amounts(1)}"
        if self.head:
            workers = f" and {counted(self.nodes - 1, 'worker')} with {amounts(1)} each"
            text = f"a head with {amounts(1, self.head)}{workers * (self.nodes > 1)}"
        elif self.nodes > 1:
            text += f" each ({amounts(self.nodes)} in all)"
        if self.partition:
            text += f" on {self.partition}" + (f" ({self.gpu_model})" if self.gpu_model else "")
        return text + (f" for {show_time(self.time)}" if self.time else "")


class Mount(msgspec.Struct, frozen=True):
    source: str
    target: str
    read_only: bool


class KubePlan(msgspec.Struct, frozen=True, kw_only=True):
    """Where on Kubernetes a cluster is, and what only Kubernetes needs to know of it."""

    server: str
    context: str
    context_was_named: bool = False  # if not, any later login to the server will do
    owner: str = ""
    namespace: str
    stem: str  # unique; the names of all its objects but the RayCluster begin with it
    image: str
    lasting: str = ""  # a folder on a mounted claim, for results and Ray's logs
    open_dashboard: bool = False  # whether a Route or Gateway may lead to it
    route: str = ""


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    name: str
    job_name: str  # unique, so that the job can be found even if the scheduler's answer is lost
    created: str
    site: str
    backend: str
    queued: bool  # if not, no scheduler keeps the time limit, so the head does
    resources: Resources
    command: tuple[str, ...]
    workdir: str
    environment: str
    mounts: tuple[Mount, ...]
    auth: bool
    timeline: bool
    interface: str
    start_timeout: int
    lost_timeout: int
    snapshot: bool = False  # whether the working folder is a copy, in the cluster's own
    variables: dict[str, str] = {}  # the site's, which give way to the user's
    workspace: WorkspaceRules | None = None
    node_ssh: bool = False
    node_domain: str = ""
    offline: bool = False
    storage: str = ""
    kube: KubePlan | None = None
    ray: str = ""  # the artifact's versions, where they are known before it runs
    python: str = ""
    # In seconds; 0 is none.
    idle_timeout: int = 0
    lease: int = 0
    warn_before: int = 0
    max_restarts: int = 0
    one_host: bool = False  # whether all the nodes run on one machine
    end_time_variable: str = ""  # the scheduler's variable that holds the job's end time
    devices_variable: str = ""  # the variable that selects a node's GPUs
