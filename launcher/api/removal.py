"""`rm` deletes ended runs, with their results and logs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api.cluster import Cluster, status_all
from launcher.api.lookup import get_all, ls
from launcher.api.signatures import takes_options
from launcher.config.keywords import LookupOptions
from launcher.errors import AccessError, ClusterError, ConfigError
from launcher.lifecycle import removal
from launcher.lifecycle.removal import EndedRun
from launcher.sites.model import in_seconds
from launcher.state.model import Status
from launcher.util.progress import log
from launcher.util.text import shortened

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(LookupOptions)
def rm(
    names: Sequence[str] = (),
    site: str | Path | None = None,
    *,
    older_than: str | None = None,
    confirm: Callable[[list[EndedRun]], bool] | None = None,
    **options: Unpack[LookupOptions],
) -> list[EndedRun]:
    """Deletes ended runs, with their results and logs.

    It follows no link, and never touches your own folder, S3 or a PVC that you have mounted.

    Args:
        names: What `get` takes, for each run. A name that has several runs needs its number.
        site: The site to look at. Default: every site that was used from this machine.
        older_than: Delete the runs that ended longer ago than this, such as `30d`. Those are all
            such runs of `names`, if any are given. A run that cannot be deleted is passed over.
        confirm: Is given the runs first, and returns whether to delete them. Default: yes.
        **options: Where to look: `ssh`, `workspace` and `namespace`.

    Returns:
        The runs that were deleted.

    Raises:
        ConfigError: Neither `names` nor `older_than` is given.
        ClusterError: A run that is named is live, unknown, another user's or needed by a live
            one, and then nothing is deleted. Or some runs could not be deleted.
    """
    names = [names] if isinstance(names, str) else names
    if not names and older_than is None:
        raise ConfigError("which runs are to be deleted?", hint="their names, or --older-than 30d")
    latest_end = None if older_than is None else time.time() - in_seconds(older_than)
    clusters = [] if names else ls(site, earlier=True, exact=True, **options)
    for name in names:
        clusters += _runs_of(name, latest_end is not None, site, options)
    distinct = {cluster._store.plan.job_name: cluster for cluster in clusters}
    runs, problems = _sort_out(list(distinct.values()), latest_end)
    if problems and latest_end is None:
        raise ClusterError("nothing was deleted", detail="\n".join(problems))
    for problem in problems:
        log.warning("skipped %s", problem)
    if runs and confirm and not confirm(list(runs.values())):
        return []
    _remove_all(runs)
    return list(runs.values())


def _runs_of(
    name: str, may_be_several: bool, site: str | Path | None, options: LookupOptions
) -> list[Cluster]:
    (cluster,) = get_all([name], site, **options)
    if cluster.name != name:  # it is NAME/N or a job id
        return [cluster]
    runs = ls(site, name=name, earlier=True, exact=True, **options)
    if len(runs) > 1 and not may_be_several:
        listed = shortened([f"{name}/{each.run}" for each in runs])
        raise ClusterError(f"{name} has several runs: {listed}", hint="NAME/N, or --older-than")
    return runs


def _sort_out(
    clusters: list[Cluster], latest_end: float | None
) -> tuple[dict[Cluster, EndedRun], list[str]]:
    """Returns the runs to delete, and what is in the way of each other one that is meant."""
    runs = {}
    problems = []
    in_use = removal.PathsInUse()
    for cluster, status in zip(clusters, status_all(clusters), strict=True):
        store = cluster._store
        try:
            if latest_end and (store.plan.created_at > latest_end or _is_live(status)):
                continue
            if obstacle := _obstacle(cluster, status, in_use):
                problems.append(f"{cluster.reference}: {obstacle}")
            elif not latest_end or removal.ended_at(store) <= latest_end:
                runs[cluster] = removal.describe(store, status)
        except (AccessError, OSError) as error:
            problems.append(f"{cluster.reference}: {error}")
    return runs, problems


def _is_live(status: Status) -> bool:
    return not (status.ending or status.is_in_doubt)


def _obstacle(cluster: Cluster, status: Status, in_use: removal.PathsInUse) -> str:
    if _is_live(status):
        return f"it is {status.state}; `launcher down {cluster.reference}` stops it"
    if status.is_in_doubt:
        return f"it is not known to have ended: {status.remark}"
    if cluster.other_owner:
        return f"it belongs to {cluster.other_owner}"
    user = in_use.user_of(cluster._store)
    return user and f"{user} is live, and needs its folder"


def _remove_all(runs: Mapping[Cluster, EndedRun]) -> None:
    problems = []
    for cluster, run in runs.items():
        try:
            removal.remove(cluster._store)
        except (AccessError, ClusterError, OSError) as error:
            problems.append(f"{run.reference}: {error}")
    if problems:
        message = f"{len(problems)} of the {len(runs)} runs could not be deleted"
        raise ClusterError(message, detail="\n".join(problems))
