"""Reproducible Ray environments and clusters on machines you don't administer."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from launcher.errors import (
    AccessError,
    ArtifactError,
    BuildError,
    ClusterError,
    ConfigError,
    JobError,
    LauncherError,
    PublishError,
    RequestError,
    SchedulerError,
    SshError,
    StorageError,
    VersionError,
)

if TYPE_CHECKING:
    from launcher.checkup import doctor
    from launcher.cleaning import gc
    from launcher.cluster import Cluster, get, ls, up
    from launcher.dashboards import job_dashboard
    from launcher.interactive import run, stage
    from launcher.jobs.client import jobs_at
    from launcher.status import Node, Status

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "ArtifactError",
    "BuildError",
    "Cluster",
    "ClusterError",
    "ConfigError",
    "JobError",
    "LauncherError",
    "Node",
    "PublishError",
    "RequestError",
    "SchedulerError",
    "SshError",
    "Status",
    "StorageError",
    "VersionError",
    "doctor",
    "gc",
    "get",
    "job_dashboard",
    "jobs_at",
    "ls",
    "run",
    "stage",
    "up",
]
_HOMES = {"job_dashboard": "dashboards", "run": "interactive", "stage": "interactive"}
_HOMES |= {"jobs_at": "jobs.client", "gc": "cleaning", "doctor": "checkup"}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES.get(name, 'cluster')}"), name)
