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
    from launcher.api.cleanup import gc
    from launcher.api.cluster import Cluster
    from launcher.api.dashboard import job_dashboard
    from launcher.api.doctor import doctor
    from launcher.api.jobs import jobs_at
    from launcher.api.login_node import run, stage
    from launcher.api.lookup import get, ls
    from launcher.api.sites import SiteDescription, describe_site, list_sites
    from launcher.api.start import up
    from launcher.sites.model import Site
    from launcher.state.model import Node, Status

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
    "Site",
    "SiteDescription",
    "SshError",
    "Status",
    "StorageError",
    "VersionError",
    "describe_site",
    "doctor",
    "gc",
    "get",
    "job_dashboard",
    "jobs_at",
    "list_sites",
    "ls",
    "run",
    "stage",
    "up",
]
_HOMES = {
    "Cluster": "api.cluster",
    "Node": "state.model",
    "Site": "sites.model",
    "SiteDescription": "api.sites",
    "describe_site": "api.sites",
    "list_sites": "api.sites",
    "Status": "state.model",
    "doctor": "api.doctor",
    "gc": "api.cleanup",
    "get": "api.lookup",
    "job_dashboard": "api.dashboard",
    "jobs_at": "api.jobs",
    "ls": "api.lookup",
    "run": "api.login_node",
    "stage": "api.login_node",
    "up": "api.start",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES[name]}"), name)
