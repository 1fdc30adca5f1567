"""A short-lived cluster for `doctor --deep`, of which nothing stays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from launcher.errors import LauncherError
from launcher.inputs.delivery import Inputs
from launcher.lifecycle import cluster_index
from launcher.lifecycle.reporter import ProgressReporter
from launcher.lifecycle.submit import create, submit
from launcher.lifecycle.watch import watch
from launcher.staging.draft import Draft
from launcher.state.model import Status
from launcher.state.store import ClusterStore
from launcher.util.progress import log


@contextmanager
def trial_cluster(draft: Draft) -> Iterator[tuple[ClusterStore, Iterator[Status]]]:
    """Starts the cluster, and gives its store and its statuses up to its end."""
    store = create(replace(draft, inputs=Inputs()))  # a trial reads no data
    try:
        submit(store)
        yield store, _statuses(store)
    finally:
        try:
            store.discard()
            cluster_index.forget(store)
        except (OSError, LauncherError) as error:
            log.warning("%s may be left: %s", store.plan.name, error)


def _statuses(store: ClusterStore) -> Iterator[Status]:
    reporter = ProgressReporter()
    for status in watch(store):
        yield status
        reporter.report(status)  # only if the caller does not give up over it
