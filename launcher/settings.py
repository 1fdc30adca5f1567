"""What the user asked for. Weakest first: config.toml, launcher.toml, LAUNCHER_*, arguments."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from launcher import paths
from launcher.errors import ConfigError, as_listed, in_plain_words, suggest
from launcher.hosts import Host, host_at
from launcher.paths import shipped_names
from launcher.progress import log
from launcher.sites import Site, load_site, site_names
from launcher.sites.model import Quantity, Size, WorkspaceRules
from launcher.tomlfile import read_toml
from launcher.units import parse_size, parse_time

_COUNTS = {"nodes": (1, 10_000), "cpus": (1, 10_000), "gpus": (0, 64)}
_COUNTS |= {"head_cpus": _COUNTS["cpus"], "head_gpus": _COUNTS["gpus"], "max_restarts": (0, 50)}
_SIZED = ("cpus", "gpus", "memory")
_LISTS = ("secrets", "extras", "groups")
_SWITCHES = {"0": False, "no": False, "false": False, "1": True, "yes": True, "true": True}
# Each of these says what to run from, so a stronger one replaces a weaker one of any kind.
_SOURCES = ("env", "artifact", "image")
_FILES = ("env", "artifact", "pod_patch", "storage_ca")
KUBERNETES_ONLY = (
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
        if sum(getattr(self, key) is not None for key in _SOURCES) > 1:
            raise ConfigError(f"give only one of {', '.join(_SOURCES)}")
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
        for key, (least, most) in _COUNTS.items():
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


@dataclass(frozen=True)
class Request:
    site: Site
    options: Options
    # A backend refuses these if it cannot honour them. A standing setting it passes over.
    insisted: frozenset[str]

    @property
    def size(self) -> Size:
        return self.site.sizes[self.options.size] if self.options.size else Size()

    @cached_property
    def host(self) -> Host:
        """Where the scheduler is called. Nothing is contacted yet."""
        site, ssh = self.site, self.options.ssh
        if not site.submitter or ssh is False:
            return host_at("")
        if site.job_around_us() and "ssh" not in self.insisted:
            return host_at("")
        if ssh is True and not site.login:
            raise ConfigError(f"the profile of {site.name} names no `login`", hint="--ssh HOST")
        if ssh is None and shutil.which(site.submitter):
            return host_at("")
        return host_at(ssh if isinstance(ssh, str) else site.login)

    def require_login_node(self) -> Host:
        if self.site.backend == "kuberay":
            hint = "`launcher exec` runs a command in a cluster, and `push --image` sends an image"
            raise ConfigError(f"{self.site.name} has no login node or folder", hint=hint)
        return self.require_host()

    def require_host(self) -> Host:
        """As `host`, for work that cannot quietly be done here instead."""
        if not self.site.submitter and self.options.ssh and "ssh" in self.insisted:
            raise ConfigError(f"the site {self.site.name} has no login host", hint="add --site")
        return self.host


def gather(site: str | Path | None, **arguments: object) -> Request:
    files = _files()
    profile = load_site(site or chosen_site(files))
    given = {key: value for key, value in arguments.items() if value not in (None, (), [])}
    given |= {key: [given[key]] for key in _LISTS if isinstance(given.get(key), str)}
    layers = []
    for path, document in files:
        layers.append(_anchored(document, path.parent))
        known = {profile.name, *site_names()}
        for name, table in document.get("sites", {}).items():
            if as_listed(name, known) == profile.name:
                layers.append(_anchored(table, path.parent))
            elif as_listed(name, known) not in known:
                log.warning("%s: [sites.%s] is for no site that is known by name", path, name)
    layers.append(_from_environment())
    if profile.backend != "kuberay":
        layers = [{k: v for k, v in layer.items() if k not in KUBERNETES_ONLY} for layer in layers]
    merged: dict[str, Any] = {}
    for layer in [*layers, given]:
        if any(key in layer for key in _SOURCES):
            merged = {key: value for key, value in merged.items() if key not in _SOURCES}
        if "size" in layer:  # a stronger size beats weaker amounts
            merged = {key: value for key, value in merged.items() if key not in _SIZED}
        merged |= layer
    if isinstance(merged.get("size"), str):
        merged["size"] = as_listed(merged["size"], profile.sizes)
    merged = _implied_by_size(profile, merged.get("size")) | merged
    try:
        return Request(profile, msgspec.convert(merged, Options), frozenset(given))
    except msgspec.ValidationError as error:
        raise ConfigError(in_plain_words(error)) from None


def of_size(site: Site, name: str) -> Request:
    """One node of that size, with no settings."""
    return Request(site, Options(size=name, **_implied_by_size(site, name)), frozenset())


def _implied_by_size(site: Site, name: object) -> dict[str, Any]:
    """What decides the partition. CPUs and memory are fitted once that is known."""
    if not isinstance(name, str):
        return {}
    if name not in site.sizes:
        hint = suggest(name, site.sizes) if site.sizes else "--cpus and --memory"
        raise ConfigError(f"{site.name} has no size {name!r}", hint=hint)
    size = site.sizes[name]
    most = max((part.gpus for part in site.partitions.values() if part.automatic), default=0)
    implied = {"gpus": min(size.gpus, most or size.gpus), "partition": size.partition}
    return {key: value for key, value in implied.items() if value}


def _files() -> list[tuple[Path, dict[str, Any]]]:
    candidates = [paths.config_dir() / "config.toml", Path.cwd() / "launcher.toml"]
    return [(path, read_toml(path, SettingsFile)) for path in candidates if path.exists()]


def chosen_site(files: list[tuple[Path, dict[str, Any]]] | None = None) -> str | Path:
    """The name or the path of the site that the settings give."""
    if chosen := os.environ.get("LAUNCHER_SITE"):
        return chosen
    for path, document in reversed(_files() if files is None else files):
        if chosen := document.get("site"):
            is_path = "/" in chosen or chosen.endswith(".toml")
            return path.parent / paths.typed(chosen) if is_path else str(chosen)
    return "slurm" if os.environ.get("SLURM_JOB_ID") else "local"


def _anchored(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path in a file is relative to that file."""
    layer = {key: value for key, value in document.items() if key in Options.__struct_fields__}
    for key in _FILES:
        if key not in layer or re.match(r"\w+:", layer[key]):
            continue
        path = folder / paths.typed(layer[key])
        name = layer[key] if os.path.exists(path) else as_listed(layer[key], shipped_names())
        layer[key] = name if name in shipped_names() else str(path)
    return layer


def _from_environment() -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for key in Options.__struct_fields__:
        variable = f"LAUNCHER_{key.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                layer[key] = int(text) if key in _COUNTS else text
                if key in _LISTS:
                    layer[key] = text.replace(",", " ").split()
                if key in ("ssh", "default_groups"):
                    layer[key] = _SWITCHES.get(text.lower(), text)
                if key in ("format", "build_on"):
                    layer[key] = text.lower()
                msgspec.convert({key: layer[key]}, Options)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{variable}: {in_plain_words(error)}") from None
            except ValueError:
                raise ConfigError(f"{variable} must be a whole number, not {text!r:.20}") from None
            except ConfigError as error:
                raise ConfigError(f"{variable}: {error.message}", hint=error.hint) from None
    return layer
