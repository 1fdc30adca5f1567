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
    from launcher.api.artifacts import Layer, image_layers, inspect_artifact, push_artifact
    from launcher.api.cleanup import Cleared, gc
    from launcher.api.cluster import Cluster
    from launcher.api.dashboard import job_dashboard
    from launcher.api.doctor import doctor
    from launcher.api.environments import (
        LockedEnvironment,
        build_artifacts,
        lock_environment,
        release_artifacts,
    )
    from launcher.api.jobs import jobs_at
    from launcher.api.login_node import run, stage
    from launcher.api.lookup import get, list_statuses, ls
    from launcher.api.start import dry_run, up
    from launcher.build.artifact import Artifact, Manifest, Package, Part
    from launcher.config.plan import Resources
    from launcher.diagnostics.checklist import Check
    from launcher.jobs.client import Jobs, RayJob
    from launcher.jobs.dashboard_proxy import Tunnel
    from launcher.staging.workspaces import Workspace
    from launcher.state.model import Ending, Node, Status

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "Artifact",
    "ArtifactError",
    "BuildError",
    "Check",
    "Cleared",
    "Cluster",
    "ClusterError",
    "ConfigError",
    "Ending",
    "JobError",
    "Jobs",
    "LauncherError",
    "Layer",
    "LockedEnvironment",
    "Manifest",
    "Node",
    "Package",
    "Part",
    "PublishError",
    "RayJob",
    "RequestError",
    "Resources",
    "SchedulerError",
    "SshError",
    "Status",
    "StorageError",
    "Tunnel",
    "VersionError",
    "Workspace",
    "build_artifacts",
    "doctor",
    "dry_run",
    "gc",
    "get",
    "image_layers",
    "inspect_artifact",
    "job_dashboard",
    "jobs_at",
    "list_statuses",
    "lock_environment",
    "ls",
    "push_artifact",
    "release_artifacts",
    "run",
    "stage",
    "up",
]
_HOMES = {
    "Artifact": "build.artifact",
    "Check": "diagnostics.checklist",
    "Cleared": "api.cleanup",
    "Cluster": "api.cluster",
    "Ending": "state.model",
    "Jobs": "jobs.client",
    "Layer": "api.artifacts",
    "LockedEnvironment": "api.environments",
    "Manifest": "build.artifact",
    "Node": "state.model",
    "Package": "build.artifact",
    "Part": "build.artifact",
    "RayJob": "jobs.client",
    "Resources": "config.plan",
    "Status": "state.model",
    "Tunnel": "jobs.dashboard_proxy",
    "Workspace": "staging.workspaces",
    "build_artifacts": "api.environments",
    "doctor": "api.doctor",
    "dry_run": "api.start",
    "gc": "api.cleanup",
    "get": "api.lookup",
    "image_layers": "api.artifacts",
    "inspect_artifact": "api.artifacts",
    "job_dashboard": "api.dashboard",
    "jobs_at": "api.jobs",
    "list_statuses": "api.lookup",
    "lock_environment": "api.environments",
    "ls": "api.lookup",
    "push_artifact": "api.artifacts",
    "release_artifacts": "api.environments",
    "run": "api.login_node",
    "stage": "api.login_node",
    "up": "api.start",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
