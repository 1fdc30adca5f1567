"""Reproducible Ray environments and clusters on machines you don't administer."""

from __future__ import annotations

from importlib import import_module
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
    SshError,
)

if TYPE_CHECKING:
    from launcher.cluster import Cluster, get, ls, up
    from launcher.dashboards import job_dashboard
    from launcher.interactive import run, stage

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
    "SshError",
    "get",
    "job_dashboard",
    "ls",
    "run",
    "stage",
    "up",
]
_HOMES = {"job_dashboard": "dashboards", "run": "interactive", "stage": "interactive"}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES.get(name, 'cluster')}"), name)
