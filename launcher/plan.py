"""A plan: everything about a cluster that was settled before it was submitted."""

from __future__ import annotations

import msgspec

from launcher.sites.model import WorkspaceRules
from launcher.units import counted, show_size, show_time

VERSION = 1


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

    def __str__(self) -> str:
        def amounts(nodes: int) -> str:
            gpus = f"{counted(nodes * self.gpus, 'GPU')}, " if self.gpus else ""
            return f"{counted(nodes * self.cpus, 'CPU')}, {gpus}{show_size(nodes * self.memory)}"

        text = f"{counted(self.nodes, 'node')} with {amounts(1)}"
        if self.nodes > 1:
            text += f" each ({amounts(self.nodes)} in all)"
        if self.partition:
            text += f" on {self.partition}" + (f" ({self.gpu_model})" if self.gpu_model else "")
        return text + (f" for {show_time(self.time)}" if self.time else "")


class Mount(msgspec.Struct, frozen=True):
    source: str
    target: str
    read_only: bool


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
