"""A backend sizes a request, renders it, and then only submits, asks and cancels."""

from __future__ import annotations

from importlib import import_module
from typing import cast

from launcher.backends.base import Backend, Job
from launcher.settings import Request

__all__ = ["Backend", "Job", "backend_name", "get_backend"]


def backend_name(request: Request) -> str:
    inside = request.site.job_around_us() and not request.host.ssh
    return f"{request.site.backend}_step" if inside else str(request.site.backend)


def get_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"launcher.backends.{name}"))
