"""Says what deleting an ended run would take away, and deletes it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.backends.registry import get_backend
from launcher.config.plan import Plan
from launcher.errors import SchedulerError
from launcher.lifecycle import cluster_index
from launcher.lifecycle.result_sources import open_source
from launcher.lifecycle.status import statuses_of
from launcher.state.folder_store import stores_in
from launcher.state.model import Status
from launcher.state.store import ClusterStore, ResultsGoneError, SiteRoot


class EndedRun(msgspec.Struct, frozen=True):
    """A run that `rm` deletes, and the results that go with it.

    Attributes:
        reference: Its name and its number, as `NAME/N`.
        site: The name of its site.
        state: How it ended.
        results: The names of its results, as `pull` would lay them out.
        size: Their size, in bytes.
        claim: On Kubernetes, the PVC that was made for its results. Its files are not listed.
    """

    reference: str
    site: str
    state: str
    results: tuple[str, ...] = ()
    size: int = 0
    claim: str = ""


def describe(store: ClusterStore, status: Status) -> EndedRun:
    """Raises OSError if it cannot tell all of the run's results."""
    run = EndedRun(f"{status.name}/{status.run}", status.site, status.state, claim=status.claim)
    if run.claim or not (store.holds_results and store.exists()):
        return run
    with suppress(ResultsGoneError), open_source(store.latest()[0], Path(), False) as source:
        files = source.all_files()
        if source.problems:
            raise OSError(source.problems[0])
        names = tuple(sorted(str(file.target) for file in files))
        return msgspec.structs.replace(run, results=names, size=sum(file.size for file in files))
    return run


def ended_at(store: ClusterStore) -> float:
    """Returns when a run ended, or when it was submitted if its record does not say."""
    latest, state = store.latest()
    ends = [period.end for period in latest.periods(state, True) if period and period.end]
    return max([store.plan.created_at, *ends])


class PathsInUse:
    """The paths that live runs need, such as the folder of the run that one comes --after."""

    def __init__(self) -> None:
        self._live_plans: dict[SiteRoot, list[Plan]] = {}

    def user_of(self, store: ClusterStore) -> str:
        """Returns the name of a live run that needs something in this one's folder, or ""."""
        for plan in self._live_at(store.site_root) if store.site_root else ():
            needed = (plan.after, plan.workdir, *(mount.source for mount in plan.mounts))
            if any(Path(path).is_relative_to(store.folder) for path in needed):
                return plan.name
        return ""

    def _live_at(self, root: SiteRoot) -> list[Plan]:
        if root not in self._live_plans:
            stores = stores_in(root, ended=0)
            pairs = zip(stores, statuses_of(stores), strict=True)
            self._live_plans[root] = [store.plan for store, status in pairs if not status.ending]
        return self._live_plans[root]


def remove(store: ClusterStore) -> None:
    if store.exists():
        with suppress(SchedulerError):  # without its folder, such a job fails at once
            get_backend(store.plan.backend).withdraw_queued_jobs(store)
    store.remove()
    cluster_index.forget(store)
