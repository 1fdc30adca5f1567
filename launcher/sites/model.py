"""What a site profile can say. docs/sites.md describes each key."""

from __future__ import annotations

import os
from pathlib import Path
from string import Template
from typing import Annotated, Literal

import msgspec

from launcher import paths
from launcher.errors import ConfigError, suggest
from launcher.units import parse_size, parse_time

Count = Annotated[int, msgspec.Meta(ge=1)]
# A number is let through so that parse_size and parse_time can say which unit it lacks.
Quantity = str | int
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


class SlurmRules(msgspec.Struct, frozen=True):
    memory: Literal["per-node", "per-cpu"] = "per-node"
    gpus: Literal["gres", "one-per-task"] = "gres"
    directives: tuple[Annotated[str, msgspec.Meta(pattern=r"^-[^\r\n]*\Z")], ...] = ()
    drop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in self.drop:
            if name not in _DROPPABLE:
                raise ConfigError(
                    f"{name!r} is no directive of ours", hint=suggest(name, _DROPPABLE)
                )


class Site(msgspec.Struct, frozen=True):
    name: str = ""
    extends: str = ""
    description: str = ""
    backend: Literal["local", "slurm"] | None = None
    scratch: tuple[str, ...] = ()
    ramdisk: tuple[str, ...] = ("/dev/shm",)
    disk: tuple[str, ...] = ("$TMPDIR", "/tmp", "/var/tmp")
    format: Literal["pack", "sif"] = "pack"
    binds: tuple[str, ...] = ("$SCRATCH",)
    interface: str = ""
    modules: tuple[str, ...] = ()
    prologue: str = ""
    start_timeout: Quantity = "10m"
    lost_timeout: Quantity = "60s"
    defaults: Defaults = Defaults()
    slurm: SlurmRules = SlurmRules()
    partitions: dict[str, Partition] = {}

    def __post_init__(self) -> None:
        parse_time(str(self.start_timeout))
        parse_time(str(self.lost_timeout))

    def scratch_dir(self) -> Path | None:
        """The first candidate whose variables are all set."""
        variables = {name: value for name, value in os.environ.items() if value}
        variables.setdefault("USER", os.environ.get("LOGNAME") or Path.home().name)
        for candidate in self.scratch:
            try:
                path = paths.typed(Template(candidate).substitute(variables))
            except (KeyError, ValueError):
                continue
            if not path.is_absolute():
                raise ConfigError(f"`scratch` of the site {self.name} is not absolute: {path}")
            return path
        return None

    def root(self) -> Path:
        """Where the site's artifacts and cluster folders live."""
        return self.scratch_dir() or paths.state_dir() / str(self.backend)

    def made_root(self) -> Path:
        try:
            self.root().mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"cannot make {self.root()}: {error.strerror}",
                hint=f"name a folder of yours as `scratch` in a profile that extends {self.name}",
            ) from None
        return self.root()

    def cache(self) -> Path:
        # A laptop may build for a site whose scratch space it does not have.
        scratch = self.scratch_dir()
        return paths.cache_dir(scratch if scratch and scratch.parent.is_dir() else None)
