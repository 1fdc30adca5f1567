"""A worker's agent: finds the head, starts Ray when told where, and ends when the head does."""

from __future__ import annotations

import threading
import time

from . import network
from .agent import Agent, Over
from .attempt import load
from .setting import Failure, Setting
from .wire import Link


class Worker(Agent):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._link: Link | None = None
        self._gcs = ""
        self._told_to_stop = False
        self._silence = ""

    def run(self) -> None:
        interface = self.setting.plan["interface"]
        named = network.candidates(interface) if interface else None
        self.ray.preload(self.env)
        self.wait_for(self.attempt.head.exists, "the head has not appeared")
        link = self._link = self._connect()
        link.tell(do="join", rank=self.setting.rank, via=link.socket.getpeername()[0])
        # Longer than the head waits, so that a worker that is cut off does not blame it first.
        link.keep_beating(self.setting.plan["lost_timeout"] * 1.5)
        threading.Thread(target=self._listen, args=(link,), daemon=True).start()

        self.wait_for(lambda: self._gcs)  # the head keeps this deadline, and knows who is late
        self.ray.start(named[0] if named else network.facing(self._gcs.split(":")[0]), self._gcs)
        self.wait_for(self.ray.is_up, "Ray has not started")
        link.tell(facts=self.facts())
        self.phase = "running"
        self.wait_for(lambda: False)

    def watch(self) -> None:
        if self._told_to_stop:
            raise Over
        super().watch()
        if self._silence:
            raise Over(self.outcome("failed", f"the head was lost: {self._silence}", rank=0))
        if not self._link:
            self.look_for_outcome()

    def _connect(self) -> Link:
        give_up = time.monotonic() + self.setting.plan["lost_timeout"] / 2
        while True:
            try:
                return Link.to_head(load(self.attempt.head), self.setting.secrets["key"])
            except OSError as error:
                if time.monotonic() > give_up:
                    raise Failure(
                        f"cannot reach the head: {error}\n"
                        "try: name the nodes' common network as `interface` in the site profile"
                    ) from None
            retry = time.monotonic() + 0.5
            self.wait_for(lambda: time.monotonic() > retry)  # noqa: B023

    def _listen(self, link: Link) -> None:
        try:
            while not self._told_to_stop:
                message = link.hear()
                self._gcs = message.get("gcs", self._gcs)
                self._told_to_stop = "stop" in message
        except OSError as error:
            self._silence = f"{self.setting.name} no longer hears from it ({error})"
