"""A backend sizes a request, renders it, and then only submits, asks and cancels."""

from __future__ import annotations

from importlib import import_module
from typing import cast

from launcher.backends.base import Backend, JobState
from launcher.config.request import Request

__all__ = ["Backend", "JobState", "backend_name", "get_backend"]
_MODULES = {
    "local": "local",
    "slurm": "slurm.scheduler",
    "slurm_step": "slurm.in_allocation",
    "pbs": "pbs.scheduler",
    "pbs_step": "pbs.in_allocation",
    "kuberay": "kuberay.backend",
}


def backend_name(request: Request) -> str:
    inside = request.site.job_around_us() and not request.host.ssh
    return f"{request.site.backend}_step" if inside else str(request.site.backend)


def get_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"launcher.backends.{_MODULES[name]}"))
