"""`ls` and `get`: the clusters that are there already."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.cluster import Cluster, status_if_reachable
from launcher.config.plan import check_name
from launcher.errors import ClusterError, suggest
from launcher.lifecycle.discover import find

if TYPE_CHECKING:
    pass


def ls(
    site: str | Path | None = None,
    *,
    ssh: str | bool | None = None,
    namespace: str | None = None,
    workspace: str | None = None,
) -> list[Cluster]:
    """The clusters at `site`, or at every site used from this machine; oldest first."""
    found = find(site, None, ssh=ssh, namespace=namespace, workspace=workspace)
    return [Cluster(each.store, each.final) for each in found]


def get(
    name: str | None = None,
    site: str | Path | None = None,
    *,
    ssh: str | bool | None = None,
    namespace: str | None = None,
    workspace: str | None = None,
) -> Cluster:
    """The cluster called `name`. With no name: the one that is live, or else the newest."""
    if name is not None:
        check_name(name)
    place = {"ssh": ssh, "namespace": namespace, "workspace": workspace}
    candidates = [Cluster(found.store, found.final) for found in find(site, name, **place)]
    if not candidates:
        names = [each.store.plan.name for each in find(site, None, **place)[-8:]] if name else []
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
