"""Finds a profile by name or path, and folds in what it extends."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from launcher.errors import ConfigError, as_listed, suggest
from launcher.sites.model import Site
from launcher.util import paths
from launcher.util.toml import read_toml


def _folders() -> list[Path]:
    return [paths.config_dir() / "sites", Path(__file__).parent]


def site_names() -> list[str]:
    return sorted({path.stem for folder in _folders() for path in folder.glob("[!.]*.toml")})


def load_site(reference: str | Path) -> Site:
    path = _find(str(reference), Path.cwd(), [])
    site = msgspec.convert({**_merged(path, []), "name": path.stem}, Site)
    if not site.backend:
        raise ConfigError(f"{path} names no backend", hint='add the line: extends = "slurm"')
    return site


def _find(reference: str, base: Path, taken: list[Path]) -> Path:
    """The user's own `delftblue` can extend ours, because a file already `taken` is passed over."""
    if "/" in reference or reference.endswith(".toml"):
        found = [base / paths.expand_user(reference)]
        if not found[0].exists():
            raise ConfigError(f"there is no site profile at {found[0]}")
    else:
        name = as_listed(reference, site_names())
        found = [path for f in _folders() if (path := f / f"{name}.toml").exists()]
    if not found:
        raise ConfigError(
            f"unknown site {reference!r}" + (f", which {taken[-1]} extends" if taken else ""),
            hint=f"{suggest(reference, site_names())}, or the path to a profile",
        )
    for path in found:
        if path.resolve() not in taken:
            return path
    raise ConfigError(f"{taken[-1]} extends {reference!r}, and so in the end itself")


def _merged(path: Path, taken: list[Path]) -> dict[str, Any]:
    document = read_toml(path, Site)
    if not document.get("extends"):
        return document
    taken = [*taken, path.resolve()]
    return _overlay(_merged(_find(document["extends"], path.parent, taken), taken), document)


def _overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        merged[key] = _overlay(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged
