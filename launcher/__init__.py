"""Reproducible Ray environments and clusters on machines you don't administer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.errors import (
    ArtifactError,
    BuildError,
    ClusterError,
    ConfigError,
    LauncherError,
    PublishError,
    RequestError,
    SchedulerError,
)

if TYPE_CHECKING:
    from launcher.cluster import Cluster, get, ls, up

__version__ = "0.1.0"
__all__ = [
    "ArtifactError",
    "BuildError",
    "Cluster",
    "ClusterError",
    "ConfigError",
    "LauncherError",
    "PublishError",
    "RequestError",
    "SchedulerError",
    "get",
    "ls",
    "up",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    from launcher import cluster

    return getattr(cluster, name)
