"""The options of a cluster, which are also its settings and the keywords of the Python API."""

from __future__ import annotations

import re
from typing import Literal

import msgspec

from launcher.errors import ConfigError
from launcher.sites.model import Quantity, WorkspaceRules
from launcher.util.units import parse_size, parse_time

COUNTS = {"nodes": (1, 10_000), "cpus": (1, 10_000), "gpus": (0, 64)}
COUNTS |= {"head_cpus": COUNTS["cpus"], "head_gpus": COUNTS["gpus"], "max_restarts": (0, 50)}
# Each of these says what to run from, so a stronger one replaces a weaker one of any kind.
SOURCES = ("env", "artifact", "image")
BACKEND_OPTIONS = (
    *("image", "registry", "namespace", "context", "secrets", "service_account", "pod_patch"),
    *("head_cpus", "head_gpus", "head_memory", "route"),
)


class Options(msgspec.Struct, frozen=True):
    env: str | None = None
    python: str | None = None
    extras: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    default_groups: bool | None = None
    artifact: str | None = None
    format: Literal["pack", "sif"] | None = None
    nodes: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    memory: Quantity | None = None
    time: Quantity | None = None
    account: str | None = None
    partition: str | None = None
    ssh: str | bool | None = None  # a host; or whether to use the profile's
    workspace: str | None = None
    build_on: Literal["here", "site"] | None = None
    storage: str | None = None
    storage_ca: str | None = None
    image: str | None = None
    registry: str | None = None
    namespace: str | None = None
    context: str | None = None
    secrets: tuple[str, ...] | None = None
    service_account: str | None = None
    pod_patch: str | None = None
    head_cpus: int | None = None
    head_gpus: int | None = None
    head_memory: Quantity | None = None
    route: str | None = None
    size: str | None = None
    idle_timeout: Quantity | None = None
    warn_before: Quantity | None = None
    max_restarts: int | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, key) is not None for key in SOURCES) > 1:
            raise ConfigError(f"give only one of {', '.join(SOURCES)}")
        if "" in (self.env, self.artifact, self.image):  # as from a variable that is not set
            raise ConfigError("the name of the environment, artifact or image is empty")
        if self.python is not None and not re.fullmatch(r"3\.\d\d?(\.\d{1,3})?", self.python):
            raise ConfigError(f"{self.python!r} is not a version of Python", hint="3.12, or 3.12.4")
        for name in (*(self.extras or ()), *(self.groups or ())):
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
                hint = "--extra or --group once for each name"
                raise ConfigError(f"{name!r} cannot name an extra or a group", hint=hint)
        if self.ssh == "":
            raise ConfigError("the name of the host for ssh is empty")
        if self.workspace is not None:
            WorkspaceRules(self.workspace or " ")
        for key, (least, most) in COUNTS.items():
            if (count := getattr(self, key)) is not None and not least <= count <= most:
                raise ConfigError(f"{key} must be from {least} to {most:,}, not {count!s:.20}")
        for size in (self.memory, self.head_memory):
            if size is not None:
                parse_size(str(size))
        for time in (self.time, self.warn_before):
            if time is not None:
                parse_time(str(time))
        if self.idle_timeout is not None:
            parse_timeout(str(self.idle_timeout))

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(str(self.memory))

    @property
    def head_memory_bytes(self) -> int | None:
        return None if self.head_memory is None else parse_size(str(self.head_memory))

    @property
    def warn_before_seconds(self) -> int | None:
        return None if self.warn_before is None else parse_time(str(self.warn_before))

    @property
    def idle_timeout_seconds(self) -> int | None:
        return None if self.idle_timeout is None else parse_timeout(str(self.idle_timeout))

    @property
    def seconds(self) -> int | None:
        return None if self.time is None else parse_time(str(self.time))


def parse_timeout(text: str) -> int:
    """Seconds, or 0 for `never`."""
    if text.strip().lower() == "never":
        return 0
    try:
        return parse_time(text)
    except ConfigError as error:
        raise ConfigError(error.message, hint=f"{error.hint}; or never") from None


class SettingsFile(Options, frozen=True):
    site: str | None = None
    sites: dict[str, Options] = {}
