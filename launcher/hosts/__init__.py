"""Where a site's commands run and its files are: this machine, or a login host over ssh."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from launcher.hosts.base import CommandResult, Dial, Host, Shell
from launcher.hosts.local import LocalHost

__all__ = ["HERE", "CommandResult", "Dial", "Host", "Shell", "host_at", "node_behind"]

HERE = LocalHost()


@cache
def host_at(destination: str) -> Host:
    """Returns the host for an ssh destination, or this machine if the destination is empty.

    The result is cached, so one connection serves the whole process.
    """
    if not destination:
        return HERE
    from launcher.hosts.openssh import Connection
    from launcher.hosts.remote import SshHost

    return SshHost(Connection(destination))


def node_behind(login_node: Host, node: str, variables: Mapping[str, str]) -> Host:
    """A compute node that is reached with ssh from `login_node`, sending these variables."""
    from launcher.hosts.openssh import Connection
    from launcher.hosts.remote import SshHost

    via = login_node.connection if isinstance(login_node, SshHost) else None
    return SshHost(Connection(node, via, dict(variables)))
