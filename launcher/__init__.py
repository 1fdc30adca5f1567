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
from launcher.version import __version__ as __version__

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
    from launcher.api.forward import Forward
    from launcher.api.jobs import jobs_at
    from launcher.api.login_node import run, stage
    from launcher.api.lookup import get, get_all, list_statuses, ls
    from launcher.api.names import cluster_names, site_names, size_names
    from launcher.api.several import down_all, wait_all
    from launcher.api.sites import (
        SiteDescription,
        describe_site,
        detect_site,
        list_sites,
        site_setup,
    )
    from launcher.api.start import dry_run, up
    from launcher.build.artifact import Artifact, Manifest, Package, Part, Project
    from launcher.config.plan import NodeGroup, NodeShape, Resources
    from launcher.diagnostics.checklist import Check
    from launcher.jobs.client import Jobs, RayJob
    from launcher.jobs.dashboard_proxy import Tunnel
    from launcher.staging.workspaces import Workspace
    from launcher.state.model import Ending, Node, Status
    from launcher.usage.nodes import NodeUsage, UsageInterval
    from launcher.usage.report import Usage
    from launcher.util.pieces import Piece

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
    "Forward",
    "JobError",
    "Jobs",
    "LauncherError",
    "Layer",
    "LockedEnvironment",
    "Manifest",
    "Node",
    "NodeGroup",
    "NodeShape",
    "NodeUsage",
    "Package",
    "Part",
    "Piece",
    "Project",
    "PublishError",
    "RayJob",
    "RequestError",
    "Resources",
    "SchedulerError",
    "SiteDescription",
    "SshError",
    "Status",
    "StorageError",
    "Tunnel",
    "Usage",
    "UsageInterval",
    "VersionError",
    "Workspace",
    "build_artifacts",
    "cluster_names",
    "describe_site",
    "detect_site",
    "doctor",
    "down_all",
    "dry_run",
    "gc",
    "get",
    "get_all",
    "image_layers",
    "inspect_artifact",
    "job_dashboard",
    "jobs_at",
    "list_sites",
    "list_statuses",
    "lock_environment",
    "ls",
    "push_artifact",
    "release_artifacts",
    "run",
    "site_names",
    "site_setup",
    "size_names",
    "stage",
    "up",
    "wait_all",
]
_HOMES = {
    "Artifact": "build.artifact",
    "Check": "diagnostics.checklist",
    "Cleared": "api.cleanup",
    "Cluster": "api.cluster",
    "Ending": "state.model",
    "Forward": "api.forward",
    "Jobs": "jobs.client",
    "Layer": "api.artifacts",
    "LockedEnvironment": "api.environments",
    "Manifest": "build.artifact",
    "Node": "state.model",
    "NodeGroup": "config.plan",
    "NodeShape": "config.plan",
    "NodeUsage": "usage.nodes",
    "Package": "build.artifact",
    "Part": "build.artifact",
    "Piece": "util.pieces",
    "Project": "build.artifact",
    "RayJob": "jobs.client",
    "Resources": "config.plan",
    "SiteDescription": "api.sites",
    "Status": "state.model",
    "Tunnel": "jobs.dashboard_proxy",
    "Usage": "usage.report",
    "UsageInterval": "usage.nodes",
    "Workspace": "staging.workspaces",
    "build_artifacts": "api.environments",
    "cluster_names": "api.names",
    "describe_site": "api.sites",
    "detect_site": "api.sites",
    "doctor": "api.doctor",
    "down_all": "api.several",
    "dry_run": "api.start",
    "gc": "api.cleanup",
    "get": "api.lookup",
    "get_all": "api.lookup",
    "image_layers": "api.artifacts",
    "inspect_artifact": "api.artifacts",
    "job_dashboard": "api.dashboard",
    "jobs_at": "api.jobs",
    "list_sites": "api.sites",
    "list_statuses": "api.lookup",
    "lock_environment": "api.environments",
    "ls": "api.lookup",
    "push_artifact": "api.artifacts",
    "release_artifacts": "api.environments",
    "run": "api.login_node",
    "site_names": "api.names",
    "site_setup": "api.sites",
    "size_names": "api.names",
    "stage": "api.login_node",
    "up": "api.start",
    "wait_all": "api.several",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `launcher --help` does not pay for it.
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
