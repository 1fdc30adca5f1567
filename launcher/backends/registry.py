"""The one module that knows which backends there are.

Another distribution adds a batch scheduler through the entry-point group `launcher.schedulers`.
"""

from __future__ import annotations

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from launcher.backends.base import Backend
from launcher.backends.batch.existing_allocation import STEP_SUFFIX, ExistingAllocationBackend
from launcher.backends.batch.queued import QueuedBackend
from launcher.backends.batch.scheduler import Scheduler
from launcher.backends.kuberay.rules import KubernetesRules
from launcher.backends.local import LocalBackend
from launcher.backends.pbs.scheduler import Pbs
from launcher.backends.slurm.scheduler import Slurm
from launcher.config.request import Request
from launcher.errors import AccessError, ConfigError
from launcher.hosts import Host
from launcher.sites.loading import Profiles
from launcher.sites.model import Site, with_rules
from launcher.util.progress import log

ENTRY_POINT_GROUP = "launcher.schedulers"


@cache
def get_backend(name: str) -> Backend[Any]:
    """The backend that a profile or a stored plan names."""
    if name == "local":
        return LocalBackend()
    if name == "kuberay":
        # The Kubernetes client takes longer to import than all of launcher.
        from launcher.backends.kuberay.backend import KubeRayBackend

        return KubeRayBackend()
    for scheduler in _schedulers().values():
        if name == scheduler.name:
            return QueuedBackend(scheduler)
        if name == scheduler.name + STEP_SUFFIX and scheduler.in_allocation:
            return ExistingAllocationBackend(scheduler, scheduler.in_allocation)
    raise ConfigError(f"the backend {name!r} is not installed", hint="install its package again")


def backend_for(request: Request) -> Backend[Any]:
    """The backend that would start a cluster for this request."""
    suffix = STEP_SUFFIX if request.is_in_allocation else ""
    return get_backend(request.site.backend + suffix)


def load_site(reference: str | Path) -> Site:
    """The profile with this name, or at this path."""
    return _profiles().load(reference)


def site_names() -> list[str]:
    return _profiles().names()


def scheduler_on(host: Host) -> Scheduler:
    """The scheduler whose commands a host has. Slurm comes first, as it may bring a qsub too."""
    for scheduler in _schedulers().values():
        if host.has_program(scheduler.submit_program):
            return scheduler
    programs = " or ".join(scheduler.submit_program for scheduler in _schedulers().values())
    hint = "--ssh USER@HOST with the site's login node, or run launcher there"
    raise ConfigError(f"{host.ssh or 'this machine'} has no {programs}", hint=hint)


def default_site() -> str:
    """The site to use when neither an option nor a setting names one."""
    return "slurm" if get_backend("slurm").enclosing_job_id() else "local"


def kubernetes_login_token() -> str:
    """The bearer token of the user's `oc login`."""
    from launcher.backends.kuberay.login import LOG_IN, log_in

    login = log_in()
    if not login.token:
        raise AccessError(f"your login to {login.server} has no token", hint=LOG_IN)
    return login.token


@cache
def _schedulers() -> dict[str, Scheduler]:
    found: dict[str, Scheduler] = {"slurm": Slurm(), "pbs": Pbs()}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            scheduler: Scheduler = entry_point.load()()
            if scheduler.name in (
                *found,
                "local",
                "kuberay",
                "kubernetes",
                *Site.__struct_fields__,
            ):
                raise ValueError(f"the name {scheduler.name!r} is taken")
            if not all(
                isinstance(path, Path) for path in (scheduler.hooks, scheduler.profile or Path())
            ):
                raise TypeError("its `hooks` and `profile` must be of the type Path")
        except Exception as error:  # a broken plugin must not keep anyone from stopping a cluster
            log.warning("cannot load the scheduler %s: %s", entry_point.value, error)
        else:
            found[scheduler.name] = scheduler
    return found


@cache
def _profiles() -> Profiles:
    schedulers = _schedulers().values()
    tables = {scheduler.name: scheduler.Rules for scheduler in schedulers}
    return Profiles(
        model=with_rules({**tables, "kubernetes": KubernetesRules}),
        backends=("local", "kuberay", *_schedulers()),
        from_plugins=[scheduler.profile for scheduler in schedulers if scheduler.profile],
    )
