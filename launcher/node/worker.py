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
        self.link: Link | None = None
        self._gcs = ""
        self._told_to_stop = False
        self._silence = ""

    def run(self) -> None:
        interface = self.setting.plan["interface"]
        named = network.candidates(interface) if interface else None
        self.ray.preload(self.env)
        self.wait_for(self.attempt.head.exists, "the head has not appeared")
        link = self.join(self.patience())
        threading.Thread(target=self._listen, args=(link,), daemon=True).start()

        self.wait_for(lambda: self._gcs)  # the head keeps this deadline, and knows who is late
        address = named[0] if named else self.setting.address
        self.ray.start(address or network.facing(self._gcs.split(":")[0]), self._gcs)
        self.wait_for(self.ray.is_up, "Ray has not started")
        self.wait_for(lambda: self.storage.passed, "the storage has not answered")
        link.tell(facts=self.facts())
        self.phase = "running"
        self.wait_for(lambda: False)

    def watch(self) -> None:
        if self._told_to_stop:
            raise Over
        super().watch()
        if self._silence:
            raise Over(self.outcome("failed", f"the head was lost: {self._silence}", rank=0))
        if not self.link:
            self.look_for_outcome()

    def patience(self) -> float:
        """How long to try a head that has published its port."""
        return float(self.setting.plan["lost_timeout"] / 2)

    def join(self, seconds: float) -> Link:
        setting = self.setting
        link = self._connect(seconds)
        link.tell(do="join", rank=setting.rank, name=setting.name, via=link.socket.getpeername()[0])
        # Longer than the head waits, so that a worker that is cut off does not blame it first.
        link.keep_beating(setting.plan["lost_timeout"] * 1.5)
        self.link = link
        return link

    def _connect(self, seconds: float) -> Link:
        give_up = time.monotonic() + seconds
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
