"""Tells apart the runs that have had one name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from launcher.errors import AccessError
from launcher.lifecycle.cluster_index import IndexEntry
from launcher.state.model import Status
from launcher.state.store import ClusterStore


@dataclass(frozen=True)
class Found:
    """One run of a name. `in_order_of_runs` fills in `run` and `is_latest`."""

    store: ClusterStore
    entry: IndexEntry | None = None  # if it comes from this machine's index
    run: int = 0
    is_latest: bool = True
    doubt: AccessError | None = None  # why its site could not say whether it is the latest

    @property
    def final(self) -> Status | None:
        """Its last status, if this machine has seen it end."""
        return self.entry.final if self.entry else None

    @property
    def numbered_name(self) -> str:
        return f"{self.store.plan.name}/{self.run}"


def in_order_of_runs(found: list[Found]) -> list[Found]:
    """Returns each cluster once and with its number, oldest first."""
    by_job: dict[str, Found] = {}
    for each in found:
        by_job.setdefault(each.store.plan.job_name, each)
    by_name: dict[tuple[str, str], list[Found]] = {}
    for each in sorted(by_job.values(), key=_created):
        runs = by_name.setdefault(each.store.name_slot, [])
        run = each.store.run_number or (runs[-1].run + 1 if runs else 1)
        # Once a site has cleaned its scratch space, the numbers begin again. An old entry of the
        # index then points at another cluster's folder, which it must not touch.
        kept = [old for old in runs if not old.entry or old.run < run]
        runs[:] = [*kept, replace(each, run=run)]
    labelled = [
        replace(each, is_latest=each is runs[-1]) for runs in by_name.values() for each in runs
    ]
    return sorted(labelled, key=_created)


def _created(found: Found) -> str:
    return found.store.plan.created
