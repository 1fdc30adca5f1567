"""Reads logs from a head that is still running, since the saved ones lag behind."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from launcher.errors import AccessError, ClusterError
from launcher.node.protocol.pod_layout import CLUSTER
from launcher.node.protocol.wire import Link
from launcher.state.head_client import Route
from launcher.util.progress import log

_PATIENCE_SECONDS = 15


class LiveLogs:
    def __init__(self) -> None:
        self._link: Link | None = None
        self._silent_since = 0.0
        self._has_warned = False

    def read(
        self, route: Callable[[], Route], file: Path, offset: int, limit: int, following: bool
    ) -> bytes | None:
        """Part of a log, or None if the head cannot be reached and the saved log must do."""
        try:
            link = self._link or self._connect(route)
            link.send_message(path=str(file.relative_to(CLUSTER)), offset=offset, limit=limit)
            data = link.receive()[1]
        except (OSError, ClusterError) as error:
            self.close()
            self._silent_since = self._silent_since or time.monotonic()
            if following and time.monotonic() < self._silent_since + _PATIENCE_SECONDS:
                return b""  # it may just be ending
            if not self._has_warned:
                log.warning("the output will lag, as only the saved part can be read: %s", error)
                self._has_warned = True
            return None
        self._silent_since = 0.0
        return data

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _connect(self, route: Callable[[], Route]) -> Link:
        try:
            self._link = route().open()
        except AccessError as error:
            # A user who may not forward ports can still read the saved logs.
            if "portforward" not in error.detail:
                raise
            raise ClusterError(error.message, detail=error.detail) from None
        self._link.socket.settimeout(60)
        self._link.send_message(do="read")
        return self._link
