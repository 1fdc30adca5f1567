"""A worker's agent in a pod. With no shared folder, it sends the head all that it has."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any

from ..agent.worker import Worker
from ..host.context import NodeContext
from ..host.periodic import every
from ..protocol.errors import NodeError
from ..protocol.files import publish
from ..protocol.log import log
from ..protocol.outcome import Outcome
from ..protocol.pod_layout import PORTS
from ..protocol.schema import Revision
from ..protocol.wire import start_thread
from .common import SIGNALLED, FileTail, WorkerOutputRelay
from .environments import PodEnvironments, is_staged
from .result_sender import LAST, ResultSender
from .tls import await_certificate

_RETRY_SECONDS = 10


class PodWorker(Worker):
    environments_class = PodEnvironments

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        publish(self.attempt.head, {"addresses": [os.environ["FQ_RAY_IP"]], "port": PORTS.agent})
        self._log = FileTail(context.folder / "log")
        self._sending = threading.Lock()
        every(1, self._send_log)
        self._output = WorkerOutputRelay(self.ray.log_copy.source, context.name, self._send_output)
        every(1, self._output.send_new)
        self._heads_revision: Revision | None = None  # if this pod has another environment
        self.usage.on_save = self._send_usage
        self._results = ResultSender(context, context.name, self.another_link)

    @property
    def runs_again(self) -> bool:
        """Whether the pod should join again, for the next attempt or as an added node."""
        is_over = self.told_to_stop and not self.context.plan["max_restarts"]
        return not self.draining and not is_over

    def run(self) -> None:
        await_certificate(self)
        super().run()

    def handle_message(self, message: dict[str, Any]) -> None:
        self._heads_revision = message.get("revision")
        super().handle_message(message)
        if "gcs" in message:
            self._results.start()
        if "gather" in message:
            start_thread(self._results.send, message["gather"])

    def poll_outcome(self) -> None:
        """Does nothing, since there is no shared folder to read an outcome from."""

    def connect_timeout(self) -> float:
        """Returns the start timeout, since KubeRay may start workers before their head."""
        return float(self.context.plan["start_timeout"])

    def report(self, outcome: Outcome) -> None:
        if outcome.kind == "signalled":
            outcome = outcome._replace(kind="lost", message=SIGNALLED)
        if outcome.rank:
            with suppress(OSError, NodeError):
                link = self.link or self.join(-1)
                self._send_log()
                link.send_message(failure=[outcome.kind, outcome.phase, outcome.message])
                self.announce_leaving(outcome)

    def main(self) -> None:
        super().main()
        with suppress(OSError):
            self._send_log()
            self._output.send_new()
        if self._heads_revision:
            self._stage(self._heads_revision)
        if self.link:
            if not self.next_environment:
                self._results.send(LAST)
            self.link.close()

    def _stage(self, revision: Revision) -> None:
        """Gets the environment that an update has given the cluster before this pod came."""
        try:
            if not is_staged(revision["environment"]):
                self.fetch_blobs(revision["pieces"])
                self.environments.stage(revision)
        except (NodeError, OSError) as error:
            log(f"this pod cannot take the cluster's environment, and tries again: {error}")
            self.next_environment = self.context.environment_id
            time.sleep(_RETRY_SECONDS)

    def _send_usage(self, text: str) -> None:
        if self.link:
            self.link.send_message(usage=text)

    def _send_output(self, text: bytes) -> None:
        if self.link:  # Ray starts only once there is one
            self.link.send_message(worker_output=os.fsdecode(text))

    def _send_log(self) -> None:
        with self._sending:
            text = self._log.read_new() if self.link else b""
            if text and self.link:
                self.link.send_message(log=os.fsdecode(text))
