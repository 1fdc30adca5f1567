"""Ties a cluster's life to this process: by an exit hook, and by a lease in case it is killed."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from launcher.errors import LauncherError
from launcher.node.constants import RELEASED
from launcher.state.folder_store import FolderStore
from launcher.util.progress import log

_RENEWALS = 6  # in each lease, so that a few may fail


class Lease:
    def __init__(self, record: FolderStore, stop: Callable[[], object]) -> None:
        self._record, self._stop, self._pid = record, stop, os.getpid()
        self._over, self._renewing = threading.Event(), threading.Lock()
        atexit.register(self._at_exit)
        if record.plan.lease:
            threading.Thread(target=self._renew, name="launcher-lease", daemon=True).start()

    def end(self) -> None:
        atexit.unregister(self._at_exit)
        self._over.set()

    def release(self) -> None:
        """From now on the cluster is on its own."""
        with self._renewing:
            self._record.host.write(self._record.attempt.lease, RELEASED.encode())
            self.end()

    def _renew(self) -> None:
        record = self._record.at(self._record.number)  # its own, for `catch_up` moves it
        while not self._over.wait(record.plan.lease / _RENEWALS):
            with self._renewing, suppress(LauncherError, OSError):
                if self._over.is_set() or record.advance_to_latest_attempt().ended:
                    return
                record.renew_lease()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:  # a forked child is not the owner
            return
        try:
            self._stop()
        except LauncherError as error:
            log.warning("%s", error)
