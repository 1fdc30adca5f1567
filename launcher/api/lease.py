"""Ends a cluster when the process that started it exits or is killed."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from launcher.errors import LauncherError
from launcher.state.store import ClusterStore
from launcher.util.progress import log

_RENEWALS_PER_LEASE = 6  # a few renewals can then fail without ending the cluster


class Lease:
    """Calls `stop` when this process exits, and renews the cluster's lease until then.

    If this process is killed, the renewals stop, and the cluster ends when its lease expires.
    """

    def __init__(self, store: ClusterStore, stop: Callable[[], object]) -> None:
        self._store = store
        self._stop = stop
        self._pid = os.getpid()
        self._ended = threading.Event()
        self._renewing = threading.Lock()
        atexit.register(self._at_exit)
        if store.plan.lease:
            threading.Thread(target=self._renew, name="launcher-lease", daemon=True).start()

    def end(self) -> None:
        """Stops renewing the lease, and removes the exit hook."""
        atexit.unregister(self._at_exit)
        self._ended.set()

    def release(self) -> None:
        """Cancels the lease, so that the cluster outlives this process."""
        with self._renewing:
            self._store.release_lease()
            self.end()

    def _renew(self) -> None:
        store = self._store
        while not self._ended.wait(store.plan.lease / _RENEWALS_PER_LEASE):
            with self._renewing, suppress(LauncherError, OSError):
                if self._ended.is_set() or store.latest()[1].ending:
                    return
                store.renew_lease()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:  # a forked child is not the owner
            return
        try:
            self._stop()
        except LauncherError as error:
            log.warning("%s", error)
