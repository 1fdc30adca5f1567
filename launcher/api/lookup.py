"""Finds the clusters that exist already."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.cluster import Cluster, status_all
from launcher.api.signatures import takes_options
from launcher.config.keywords import LookupOptions
from launcher.errors import ClusterError, ConfigError
from launcher.lifecycle.discover import exactly_at, find
from launcher.lifecycle.references import candidates
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.runs import Found
from launcher.state.model import Status

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(LookupOptions)
def ls(
    site: str | Path | None = None,
    *,
    name: str | None = None,
    earlier: bool = False,
    ended: int | None = None,
    exact: bool = False,
    **options: Unpack[LookupOptions],
) -> list[Cluster]:
    """Lists the clusters, both live and ended.

    Args:
        site: The site to look at. Default: every site that was used from this machine.
        name: List only the clusters that have the name of this one. It is what `get` takes, and
            raises the same errors.
        earlier: Whether to list every run of a name, and not only its latest. A run whose results
            hold a volume is always listed.
        ended: How many ended clusters will do, the newest. A site that has thousands then need not
            read them all. More may be listed. Default: all.
        exact: Whether to leave out the clusters of the site's other workspaces, if `workspace` is
            given, and those of other profiles that share the folder of `site`.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The clusters, oldest first.
    """
    if name is not None:
        name = candidates(name, site, **options)[-1].store.plan.name
    found = find(site, name, earlier=earlier, ended=ended, with_claims=True, **options)
    if exact:
        found = exactly_at(found, resolve_request(site, **options), bool(site))
    clusters = [_cluster(each) for each in found]
    return [c for c in clusters if earlier or c._is_latest or c.status(or_unknown=True).claim]


@takes_options(LookupOptions)
def list_statuses(
    site: str | Path | None = None,
    *,
    name: str | None = None,
    earlier: bool = False,
    **options: Unpack[LookupOptions],
) -> list[Status]:
    """Returns the status of each cluster that `ls` lists.

    If a cluster's site cannot be reached, its state is `unknown` and its `reason` says why.

    Args:
        site: The site to look at. Default: every site that was used from this machine.
        name: List only the clusters that have the name of this one. It is what `get` takes, and
            raises the same errors.
        earlier: Whether to list every run of a name, and not only its latest.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The statuses, oldest cluster first.
    """
    return status_all(ls(site, name=name, earlier=earlier, **options))


@takes_options(LookupOptions)
def get(
    name: str | None = None, site: str | Path | None = None, **options: Unpack[LookupOptions]
) -> Cluster:
    """Finds one cluster, which any process may have started.

    Args:
        name: A name for its latest run, `NAME/N` for run number N, or the id of any of the
            cluster's jobs. Default: the only live cluster, or else the newest.
        site: The site to look at. Default: every site that was used from this machine.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The cluster. It keeps running when this process exits.

    Raises:
        ClusterError: No cluster matches, or it is not clear which one is meant.
    """
    clusters = [_cluster(found) for found in candidates(name, site, **options)]
    if len(clusters) == 1 and (name or not clusters[0]._final):
        return clusters[0]
    statuses = zip(clusters, status_all(clusters), strict=True)
    live = [(cluster, status) for cluster, status in statuses if not status.ending]
    if len(live) > 1:
        listed = ", ".join(f"{status.name} on {status.site}" for _, status in live)
        hint = "add --site" if name else "name one"
        raise ClusterError(f"there are several clusters: {listed}", hint=hint)
    if live:
        return live[0][0]
    newest = clusters[-1]
    # Only its site knows whether the name has been used again, from another machine.
    return get(newest.name, site, **options) if newest._final and not name else newest


@takes_options(LookupOptions)
def get_all(
    names: Sequence[str], site: str | Path | None = None, **options: Unpack[LookupOptions]
) -> list[Cluster]:
    """Finds several clusters, or fails without returning any.

    Args:
        names: What `get` takes, for each of them.
        site: The site to look at. Default: every site that was used from this machine.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The clusters, in the order given. One that is named twice is returned once.

    Raises:
        ClusterError: Some of the names match no cluster, or several. The error has each of them.
    """
    if isinstance(names, str):
        names = [names]
    if len(names) == 1:
        return [get(names[0], site, **options)]
    resolve_request(site, **options)  # a mistake in these is no fault of each name
    clusters: dict[str, Cluster] = {}
    problems = []
    for name in names:
        try:
            cluster = get(name, site, **options)
        except (ClusterError, ConfigError) as error:
            problems.append(str(error))
        else:
            clusters.setdefault(cluster._store.plan.job_name, cluster)
    if problems:
        message = f"{len(problems)} of the {len(names)} names cannot be used, so nothing was done"
        raise ClusterError(message, detail="\n".join(problems))
    return list(clusters.values())


def _cluster(found: Found) -> Cluster:
    return Cluster(
        found.store, found.final, run=found.run, is_latest=found.is_latest, doubt=found.doubt
    )
