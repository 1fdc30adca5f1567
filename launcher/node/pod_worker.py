"""A worker in a pod. With no shared folder, its log and its failure go over its link."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from .attempt import Outcome, publish
from .context import Failure, NodeContext
from .pod_common import SIGNALLED, FileTail, every
from .pod_layout import PORTS
from .worker import Worker


class PodWorker(Worker):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        publish(self.attempt.head, {"addresses": [os.environ["FQ_RAY_IP"]], "port": PORTS.agent})
        self._log, self._sending = FileTail(context.folder / "log"), threading.Lock()
        every(1, self._send_log)

    @property
    def goes_again(self) -> bool:
        """Its pod is there to be used: by the next attempt, or as a node that has been added."""
        is_over = self.told_to_stop and not self.context.plan["max_restarts"]
        return not self.draining and not is_over

    def look_for_outcome(self) -> None:
        """There is no shared folder to find one in."""

    def patience(self) -> float:
        """An operator can be set to start workers without waiting for their head."""
        return float(self.context.plan["start_timeout"])

    def report(self, outcome: Outcome) -> None:
        if outcome.kind == "signalled":
            outcome = outcome._replace(kind="lost", message=SIGNALLED)
        if outcome.rank:
            with suppress(OSError, Failure):
                link = self.link or self.join(-1)
                self._send_log()
                link.send_message(failure=[outcome.kind, outcome.phase, outcome.message])
                self.take_leave(outcome)

    def live(self) -> None:
        super().live()
        with suppress(OSError):
            self._send_log()
        if self.link:
            self.link.close()

    def _send_log(self) -> None:
        with self._sending:
            text = self._log.more() if self.link else b""
            if text and self.link:
                self.link.send_message(log=os.fsdecode(text))
