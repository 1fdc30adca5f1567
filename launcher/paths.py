"""Where launcher finds its own files and keeps the user's."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def shipped(folder: str) -> Path:
    """`envs`, `images` or `scripts`: inside an installed package, beside it in a checkout."""
    installed = PACKAGE / "data" / folder
    return installed if installed.is_dir() else PACKAGE.parent / folder


def typed(text: str | Path) -> Path:
    """A path as a user wrote it. Path.expanduser would raise on a mistyped ~name."""
    return Path(os.path.expanduser(text))


def config_dir() -> Path:
    return _xdg("XDG_CONFIG_HOME") or Path.home() / ".config/launcher"


def state_dir() -> Path:
    return _xdg("XDG_STATE_HOME") or Path.home() / ".local/state/launcher"


def cache_dir(scratch: Path | None = None) -> Path:
    """Packages and builds run to gigabytes, so a site's scratch space comes before the home."""
    return _xdg("XDG_CACHE_HOME") or (
        scratch / "cache" if scratch else Path.home() / ".cache/launcher"
    )


def _xdg(variable: str) -> Path | None:
    value = os.environ.get(variable, "")
    return Path(value, "launcher") if os.path.isabs(value) else None
