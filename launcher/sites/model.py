"""What a site profile can say. docs/sites.md describes each key."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal

import msgspec

from launcher.errors import ConfigError, suggest
from launcher.util import paths
from launcher.util.units import parse_size, parse_time

Count = Annotated[int, msgspec.Meta(ge=1)]
# A number is let through so that parse_size and parse_time can say which unit it lacks.
Quantity = str | int
# These enter a directive, whose quoting differs from a shell's and from one release to the next.
PLAIN_WORD = r"^[A-Za-z0-9_.+@,:/=-]*\Z"
Plain = Annotated[str, msgspec.Meta(pattern=PLAIN_WORD)]
Directive = Annotated[str, msgspec.Meta(pattern=r"^-[^\r\n]*\Z")]
Command = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
_DROPPABLE = (
    *("--partition", "--account", "--time", "--nodes", "--ntasks", "--ntasks-per-node"),
    *("--cpus-per-task", "--mem-per-cpu", "--mem", "--gpus-per-task", "--gres", "--no-requeue"),
)


class Partition(msgspec.Struct, frozen=True):
    """One node's worth of limits. What is left out is left to the scheduler."""

    cpus: Count | None = None
    memory: Quantity | None = None
    max_memory_per_cpu: Quantity | None = None
    memory_per_cpu: Quantity | None = None
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    gpu_model: str = ""
    max_nodes: Count | None = None
    max_time: Quantity | None = None
    automatic: bool = True
    gpu_vendor: Literal["nvidia", "amd"] = "nvidia"
    whole: bool = False
    queue: Plain | None = None
    select: Plain = ""

    def __post_init__(self) -> None:
        for size in (self.memory, self.max_memory_per_cpu, self.memory_per_cpu):
            if size is not None:
                parse_size(str(size))
        if self.max_time is not None:
            parse_time(str(self.max_time))


class Defaults(msgspec.Struct, frozen=True):
    cpus: Count = 2
    cpus_per_gpu: Count = 4
    memory_per_cpu: Quantity = "2G"
    time: Quantity = "1h"
    account: str = ""
    partition: str = ""

    def __post_init__(self) -> None:
        parse_size(str(self.memory_per_cpu))
        parse_time(str(self.time))


class Size(msgspec.Struct, frozen=True):
    """One node's share. It shrinks to what a node has, and memory follows the CPUs if left out."""

    cpus: Count | None = None
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    memory: Quantity | None = None
    partition: str = ""

    def __post_init__(self) -> None:
        if self.memory is not None:
            parse_size(str(self.memory))

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(str(self.memory))


class SlurmRules(msgspec.Struct, frozen=True):
    memory: Literal["per-node", "per-cpu"] = "per-node"
    gpus: Literal["gres", "one-per-task"] = "gres"
    directives: tuple[Directive, ...] = ()
    drop: tuple[str, ...] = ()
    sbcast_nodes: Count | None = None  # from this many nodes on, Slurm hands out the artifact

    def __post_init__(self) -> None:
        for name in self.drop:
            if name not in _DROPPABLE:
                raise ConfigError(
                    f"{name!r} is no directive of ours", hint=suggest(name, _DROPPABLE)
                )


class PbsRules(msgspec.Struct, frozen=True):
    place: Plain = "scatter"
    gpus: Plain = "ngpus"
    directives: tuple[Directive, ...] = ()

    def __post_init__(self) -> None:
        if {"pack", "free"} & set(self.place.split(":")):
            raise ConfigError(
                f"place = {self.place!r} would put several nodes on one host", hint="scatter"
            )


class KubernetesRules(msgspec.Struct, frozen=True):
    gpus: str = "nvidia.com/gpu"
    routes: bool = False
    pull_registry: str = ""
    queue_timeout: Quantity = "7d"
    patch: dict[str, Any] = {}

    def __post_init__(self) -> None:
        parse_time(str(self.queue_timeout))


class WorkspaceRules(msgspec.Struct, frozen=True):
    name: str = ""  # none: the site has no workspaces
    days: Count = 30
    filesystem: str = ""
    find: Command = ("ws_find",)
    allocate: Command = ("ws_allocate",)
    list: Command = ("ws_list",)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_.-]*)?", self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a workspace",
                hint="letters, digits, dots, dashes and underscores",
            )


class Site(msgspec.Struct, frozen=True):
    name: str = ""
    extends: str = ""
    description: str = ""
    backend: Literal["local", "slurm", "pbs", "kuberay"] | None = None
    login: str = ""
    node_ssh: bool = False
    node_domain: str = ""
    offline: bool = False
    login_offline: bool = False
    snapshot_limit: Quantity = "500M"
    scratch: tuple[str, ...] = ()
    ramdisk: tuple[str, ...] = ("/dev/shm",)
    disk: tuple[str, ...] = ("$TMPDIR", "/tmp", "/var/tmp")
    format: Literal["pack", "sif"] = "pack"
    glibc: str = ""
    binds: tuple[str, ...] = ("$SCRATCH",)
    interface: str = ""
    modules: tuple[str, ...] = ()
    prologue: str = ""
    start_timeout: Quantity = "10m"
    lost_timeout: Quantity = "60s"
    defaults: Defaults = Defaults()
    slurm: SlurmRules = SlurmRules()
    pbs: PbsRules = PbsRules()
    kubernetes: KubernetesRules = KubernetesRules()
    workspace: WorkspaceRules = WorkspaceRules()
    partitions: dict[str, Partition] = {}
    sizes: dict[str, Size] = {}

    def __post_init__(self) -> None:
        parse_time(str(self.start_timeout))
        parse_time(str(self.lost_timeout))
        parse_size(str(self.snapshot_limit))
        if not re.fullmatch(r"(2\.\d\d)?", self.glibc):
            hint = "what `getconf GNU_LIBC_VERSION` prints on a node, such as 2.34"
            raise ConfigError(f"{self.glibc!r} is not a version of glibc", hint=hint)

    @property
    def submitter(self) -> str:
        """The program whose presence says that this machine belongs to the site."""
        return {"slurm": "sbatch", "pbs": "qsub"}.get(str(self.backend), "")

    def job_around_us(self) -> str:
        """The id of the job of this site's scheduler that we run in, if any."""
        if self.backend == "pbs":
            # PBS_JOBID alone proves nothing: HLRS has its users export it on their laptops.
            return os.environ.get("PBS_JOBID", "") if "PBS_ENVIRONMENT" in os.environ else ""
        return os.environ.get("SLURM_JOB_ID", "") if self.backend == "slurm" else ""

    def scratch_dir(self, environ: Mapping[str, str] = os.environ) -> Path | None:
        """The first candidate whose variables are all set."""
        variables = {name: value for name, value in environ.items() if value}
        variables.setdefault("USER", environ.get("LOGNAME") or paths.home(environ).name)
        for candidate in self.scratch:
            try:
                path = paths.expand_user(Template(candidate).substitute(variables), environ)
            except (KeyError, ValueError):
                continue
            if not path.is_absolute():
                raise ConfigError(f"`scratch` of the site {self.name} is not absolute: {path}")
            return path
        return None

    def uses_workspace(self, environ: Mapping[str, str]) -> bool:
        return bool(self.workspace.name) and not self.scratch_dir(environ)

    def root(self, environ: Mapping[str, str] = os.environ) -> Path:
        """Where the site's artifacts and cluster folders live, unless that is a workspace."""
        return self.scratch_dir(environ) or paths.state_dir(environ) / str(self.backend)

    def cache(self) -> Path:
        # A laptop may build for a site whose scratch space it does not have.
        scratch = self.scratch_dir()
        return paths.cache_dir(scratch if scratch and scratch.parent.is_dir() else None)
