"""A worker's agent: finds the head, starts Ray when told where, and ends when the head says."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from . import network
from .agent import Agent, AttemptEnded
from .attempt import Attempt, Outcome, load
from .constants import DRAINED
from .context import Failure, NodeContext, say
from .ray_node import own_program
from .wire import Link


class Worker(Agent):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.link: Link | None = None
        self.told_to_stop = self.draining = False
        self._gcs = ""
        self._silence = ""
        self._called = False
        self._drain_until = float("inf")

    def run(self) -> None:
        interface = self.context.plan["interface"]
        named = network.candidates(interface) if interface else None
        self.ray.preload(self.env)
        self._await_head()
        link = self.join(self.patience())
        threading.Thread(target=self._listen, args=(link,), daemon=True).start()

        self.wait_for(lambda: self._gcs)  # the head keeps this deadline, and knows who is late
        if not self.draining:
            address = named[0] if named else self.context.address
            self.ray.start(address or network.facing(self._gcs.split(":")[0]), self._gcs)
            self.wait_for(self.ray.is_up, "Ray has not started")
            self.wait_for(lambda: self.storage.passed, "the storage has not answered")
            link.send_message(facts=self.facts())
            self.phase = "running"
            self.wait_for(lambda: self.draining)
            self._drain(link)
        link.send_message(leaving=DRAINED)

    def watch(self) -> None:
        if self.told_to_stop:
            raise AttemptEnded
        if not (self.draining and self.ray.has_ended()):
            super().watch()
        if self._silence:
            raise AttemptEnded(self.outcome("lost", f"the head was lost: {self._silence}", rank=0))
        if not self.link:
            self.look_for_outcome()
        elif self._called:
            self._called = False
            self.link.send_message(present=True)

    def report(self, outcome: Outcome) -> None:
        if not (self.context.addition or self.draining):
            super().report(outcome)
            return
        self.take_leave(outcome)
        Attempt(self.context.folder).claim(outcome)

    def take_leave(self, outcome: Outcome) -> None:
        """For an end that is this node's alone."""
        cause = outcome.message.partition("\n")[0].replace("the node was lost: ", "")
        words = {"signalled": "was ended: its job ran out, or was cancelled or preempted"}
        with suppress(OSError):
            if self.link:
                self.link.send_message(leaving=words.get(outcome.kind, f"was lost: {cause}"))

    def patience(self) -> float:
        """How long to try a head that has published its port."""
        return float(self.context.plan["lost_timeout"] / 2)

    def join(self, seconds: float) -> Link:
        context = self.context
        link = self._connect(seconds)
        link.send_message(
            do="join", id=context.id, name=context.name, via=link.socket.getpeername()[0]
        )
        # Longer than the head waits, so that a worker that is cut off does not blame it first.
        link.keep_beating(context.plan["lost_timeout"] * 1.5)
        self.link = link
        return link

    def _await_head(self) -> None:
        """Looks ever more rarely, for there may be a thousand of us."""
        began, due = time.monotonic(), 0.0

        def has_appeared() -> bool:
            nonlocal due
            now = time.monotonic()
            if now < due:
                return False
            due = now + min((now - began) / 4, 2)
            return self.context.joins.head.exists()

        self.wait_for(has_appeared, "the head has not appeared")

    def _connect(self, seconds: float) -> Link:
        give_up = time.monotonic() + seconds
        while True:
            try:
                return Link.to_head(load(self.context.joins.head), self.context.secrets["key"])
            except OSError as error:
                if time.monotonic() > give_up:
                    raise Failure(
                        f"cannot reach the head: {error}\n"
                        "try: name the nodes' common network as `interface` in the site profile"
                    ) from None
            retry = time.monotonic() + 0.5
            self.wait_for(lambda: time.monotonic() > retry)  # noqa: B023

    def _drain(self, link: Link) -> None:
        say("draining")
        report, said = self.context.short / "holds.json", None
        argv = own_program("drain", self.ray.node_id, str(report))
        env = {**self.env, "RAY_ADDRESS": self._gcs}
        drainer = self.children.spawn(argv, env=env)

        def is_over() -> bool:
            nonlocal said, drainer
            holds = load(report)
            if holds != said:
                link.send_message(holds=holds)
                said = holds
            if drainer.code is not None:  # a busy GCS is no reason to give up a node's work
                drainer = self.children.spawn(argv, env=env)
            return self.ray.has_ended() or time.monotonic() > self._drain_until

        self.wait_for(is_over)

    def _listen(self, link: Link) -> None:
        try:
            while not self.told_to_stop:
                message = link.receive_message()
                if "drain" in message:
                    if message["drain"] is not None:
                        self._drain_until = time.monotonic() + message["drain"]
                    self.draining = True
                    with suppress(OSError):
                        (self.context.folder / "draining").touch()
                self._gcs = message.get("gcs", self._gcs)
                self._called = self._called or "roll_call" in message
                self.told_to_stop = "stop" in message
        except OSError as error:
            self._silence = f"{self.context.name} no longer hears from it ({error})"
