"""A backend sizes a request, renders it, and then only submits, asks and cancels."""

from __future__ import annotations

import os
from importlib import import_module
from typing import cast

from launcher.backends.base import Backend, Job
from launcher.sites import Site

__all__ = ["Backend", "Job", "backend_name", "get_backend"]


def backend_name(site: Site) -> str:
    if site.backend == "slurm" and os.environ.get("SLURM_JOB_ID"):
        return "slurm_step"
    return str(site.backend)


def get_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"launcher.backends.{name}"))
