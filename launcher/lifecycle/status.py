"""Finds out the status of clusters: it observes, decides and applies until all is done."""

from __future__ import annotations

import time
from collections.abc import Sequence

from launcher.backends.registry import get_backend
from launcher.errors import AccessError
from launcher.lifecycle.apply import Action, apply
from launcher.lifecycle.decide import decide
from launcher.lifecycle.observe import ask, blank_status, read
from launcher.lifecycle.snapshot import Answers, Snapshot
from launcher.state.model import Status
from launcher.state.store import ClusterStore


def status_of(store: ClusterStore) -> Status:
    """Returns the cluster's status. Raises AccessError or OSError if its files cannot be read."""
    store, record = store.latest()
    return _status_from(store, ask([(store, record)])[0])


def statuses_of(stores: Sequence[ClusterStore]) -> list[Status]:
    """Asks each site's scheduler once. A cluster that cannot be read has the state `unknown`."""
    by_site: dict[tuple[str, ...], list[ClusterStore]] = {}
    for store in stores:
        namespace = get_backend(store.plan.backend).namespace_of(store.plan)
        by_site.setdefault((store.plan.backend, store.name_slot[0], namespace), []).append(store)
    statuses: dict[ClusterStore, Status] = {}
    for own in by_site.values():
        statuses.update(zip(own, _statuses_at_one_site(own), strict=True))
    return [statuses[store] for store in stores]


def settle(
    store: ClusterStore, seen: Snapshot, tried: set[tuple[Action, ...]]
) -> tuple[Snapshot, Status]:
    """Takes the actions that the snapshot calls for, and looks again after each change.

    `tried` collects the actions. What has not worked is not tried again for the same answers.
    """
    while True:
        status, actions = decide(seen, time.time())
        if not actions or actions in tried:
            return seen, status
        tried.add(actions)
        apply(store, actions)
        seen = read(store, seen.answers)


def _status_from(store: ClusterStore, answers: Answers) -> Status:
    seen, status = settle(store, read(store, answers), set())
    return status_of(store) if seen.record.goes_on else status


def _statuses_at_one_site(stores: list[ClusterStore]) -> list[Status]:
    try:
        attempts = [store.latest() for store in stores]
        pairs = zip(attempts, ask(attempts), strict=True)
        return [_status_from(store, answers) for (store, _), answers in pairs]
    except AccessError as error:
        return [blank_status(store, error.message) for store in stores]
    except OSError as error:
        if len(stores) == 1:
            return [blank_status(stores[0], str(error))]
    # One folder that cannot be read must not hide the others.
    return [_statuses_at_one_site([store])[0] for store in stores]
