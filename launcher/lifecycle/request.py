"""What the user asked for. Weakest first: config.toml, launcher.toml, LAUNCHER_*, arguments."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from launcher.backends.registry import default_site, get_backend, load_site, site_names
from launcher.config.options import (
    BACKEND_OPTIONS,
    CHOICES,
    COUNTS,
    LISTS,
    PATHS,
    SOURCES,
    SWITCHES,
    Options,
    SettingsFile,
)
from launcher.config.request import Request
from launcher.errors import ConfigError, match_choice, suggest, validation_message
from launcher.sites import Site
from launcher.util import paths
from launcher.util.paths import shipped_names
from launcher.util.progress import log
from launcher.util.toml import read_toml

_SIZED = ("cpus", "gpus", "memory")
_BOOLEANS = {"0": False, "no": False, "false": False, "1": True, "yes": True, "true": True}


def resolve_request(site: str | Path | None, **arguments: object) -> Request:
    files = _files()
    profile = load_site(site or chosen_site(files))
    backend = get_backend(profile.backend)
    given = {key: value for key, value in arguments.items() if value not in (None, (), [])}
    given |= {key: [given[key]] for key in LISTS if isinstance(given.get(key), str)}
    layers = []
    for path, document in files:
        layers.append(_anchored(document, path.parent))
        known = {profile.name, *site_names()}
        for name, table in document.get("sites", {}).items():
            if match_choice(name, known) == profile.name:
                layers.append(_anchored(table, path.parent))
            elif match_choice(name, known) not in known:
                log.warning("%s: [sites.%s] is for no site that is known by name", path, name)
    layers.append(_from_environment())
    foreign = set(BACKEND_OPTIONS) - backend.caps.options
    layers = [{k: v for k, v in layer.items() if k not in foreign} for layer in layers]
    merged: dict[str, Any] = {}
    for layer in [*layers, given]:
        if any(key in layer for key in SOURCES):
            merged = {key: value for key, value in merged.items() if key not in SOURCES}
        if "size" in layer:  # a stronger size beats weaker amounts
            merged = {key: value for key, value in merged.items() if key not in _SIZED}
        merged |= layer
    if isinstance(merged.get("size"), str):
        merged["size"] = match_choice(merged["size"], profile.sizes)
    merged = _implied_by_size(profile, merged.get("size")) | merged
    try:
        options = msgspec.convert(merged, Options)
    except msgspec.ValidationError as error:
        raise ConfigError(validation_message(error)) from None
    return Request(profile, options, backend.caps, frozenset(given), backend.enclosing_job_id())


def of_size(site: Site, name: str) -> Request:
    """One node of that size, with no settings."""
    options = Options(size=name, **_implied_by_size(site, name))
    return Request(site, options, get_backend(site.backend).caps)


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
            return path.parent / paths.expand_user(chosen) if is_path else str(chosen)
    return default_site()


def _anchored(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path in a file is relative to that file."""
    layer = {key: value for key, value in document.items() if key in Options.__struct_fields__}
    for key in PATHS:
        if key not in layer or re.match(r"\w+:", layer[key]):
            continue
        path = folder / paths.expand_user(layer[key])
        name = layer[key] if os.path.exists(path) else match_choice(layer[key], shipped_names())
        layer[key] = name if name in shipped_names() else str(path)
    return layer


def _from_environment() -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for key in Options.__struct_fields__:
        variable = f"LAUNCHER_{key.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                layer[key] = int(text) if key in COUNTS else text
                if key in LISTS:
                    layer[key] = text.replace(",", " ").split()
                if key in SWITCHES:
                    layer[key] = _BOOLEANS.get(text.lower(), text)
                if key in CHOICES:
                    layer[key] = text.lower()
                msgspec.convert({key: layer[key]}, Options)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{variable}: {validation_message(error)}") from None
            except ValueError:
                raise ConfigError(f"{variable} must be a whole number, not {text!r:.20}") from None
            except ConfigError as error:
                raise ConfigError(f"{variable}: {error.message}", hint=error.hint) from None
    return layer
