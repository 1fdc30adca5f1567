"""Where launcher finds its own files and keeps the user's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def shipped(folder: str) -> Path:
    """`envs`, `images` or `scripts`: inside an installed package, beside it in a checkout."""
    installed = PACKAGE / "data" / folder
    return installed if installed.is_dir() else PACKAGE.parent / folder


def shipped_names() -> list[str]:
    return sorted(folder.name for folder in shipped("envs").iterdir() if folder.is_dir())


def is_shipped(file: Path) -> bool:
    return file.parent.parent == shipped("envs")


def home(environ: Mapping[str, str] = os.environ) -> Path:
    return Path(environ.get("HOME") or Path.home())


def expand_user(text: str | Path, environ: Mapping[str, str] = os.environ) -> Path:
    """A path as a user wrote it. Path.expanduser would raise on a mistyped ~name."""
    if environ is os.environ:
        return Path(os.path.expanduser(text))
    parts = Path(text).parts
    return home(environ).joinpath(*parts[1:]) if parts[:1] == ("~",) else Path(text)


def config_dir() -> Path:
    return _xdg("XDG_CONFIG_HOME") or home() / ".config/launcher"


def state_dir(environ: Mapping[str, str] = os.environ) -> Path:
    return _xdg("XDG_STATE_HOME", environ) or home(environ) / ".local/state/launcher"


def cache_dir(scratch: Path | None = None, environ: Mapping[str, str] = os.environ) -> Path:
    """Packages and builds run to gigabytes, so a site's scratch space comes before the home."""
    return _xdg("XDG_CACHE_HOME", environ) or (
        scratch / "cache" if scratch else home(environ) / ".cache/launcher"
    )


def _xdg(variable: str, environ: Mapping[str, str] = os.environ) -> Path | None:
    value = environ.get(variable, "")
    return Path(value, "launcher") if os.path.isabs(value) else None
