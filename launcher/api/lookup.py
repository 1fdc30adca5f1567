"""Finds the clusters that exist already."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.cluster import Cluster, status_if_reachable
from launcher.api.signatures import takes_options
from launcher.config.keywords import LookupOptions
from launcher.config.plan import check_name
from launcher.errors import ClusterError, suggest
from launcher.lifecycle.discover import find
from launcher.state.model import Status

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(LookupOptions)
def ls(site: str | Path | None = None, **options: Unpack[LookupOptions]) -> list[Cluster]:
    """Lists the clusters, both live and ended.

    Args:
        site: The site to look at. Default: every site that was used from this machine.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The clusters, oldest first.
    """
    found = find(site, None, **options)
    return [Cluster(each.store, each.final) for each in found]


@takes_options(LookupOptions)
def list_statuses(site: str | Path | None = None, **options: Unpack[LookupOptions]) -> list[Status]:
    """Returns the status of each cluster that `ls` lists.

    If a cluster's site cannot be reached, its state is `unknown` and its `reason` says why.

    Args:
        site: The site to look at. Default: every site that was used from this machine.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The statuses, oldest cluster first.
    """
    return [status_if_reachable(cluster) for cluster in ls(site, **options)]


@takes_options(LookupOptions)
def get(
    name: str | None = None, site: str | Path | None = None, **options: Unpack[LookupOptions]
) -> Cluster:
    """Finds one cluster, which any process may have started.

    Args:
        name: The name of the cluster. Default: the only live cluster, or else the newest.
        site: The site to look at. Default: every site that was used from this machine.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The cluster. It keeps running when this process exits.

    Raises:
        ClusterError: No cluster matches, or several live ones do.
    """
    if name is not None:
        check_name(name)
    candidates = [Cluster(found.store, found.final) for found in find(site, name, **options)]
    if not candidates:
        names = [each.store.plan.name for each in find(site, None, **options)[-8:]] if name else []
        if name and names:
            raise ClusterError(f"there is no cluster {name!r}", hint=suggest(name, names))
        raise ClusterError("there is no cluster", hint="launcher up; or --site, to look elsewhere")
    if len(candidates) == 1:
        return candidates[0]
    live = [(c, status) for c in candidates if not (status := status_if_reachable(c)).ending]
    if len(live) > 1:
        listed = ", ".join(f"{status.name} on {status.site}" for _, status in live)
        hint = "add --site" if name else "name one"
        raise ClusterError(f"there are several clusters: {listed}", hint=hint)
    return live[0][0] if live else candidates[-1]
