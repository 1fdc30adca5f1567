"""Where a site's commands run and its files are: this machine, or a login host over ssh."""

from __future__ import annotations

from functools import cache

from launcher.hosts.base import CommandResult, Dial, Host
from launcher.hosts.local import Here

__all__ = ["HERE", "CommandResult", "Dial", "Host", "host_at"]

HERE = Here()


@cache
def host_at(destination: str) -> Host:
    """Returns the host for an ssh destination, or this machine if the destination is empty.

    The result is cached, so one connection serves the whole process.
    """
    if not destination:
        return HERE
    from launcher.hosts.openssh import Connection
    from launcher.hosts.remote import Remote

    return Remote(Connection(destination))
