"""What the head's agent and a worker's have in common: waiting watchfully, and ending cleanly."""

from __future__ import annotations

import os
import signal
import time
import traceback
from contextlib import suppress
from typing import Any, Callable

from .attempt import FAILURE_CODE, Outcome
from .children import TICK, Children, is_alive
from .context import Failure, Lost, NodeContext, say
from .ray_node import RayNode
from .storage import StorageCheck


class AttemptEnded(Exception):
    """The attempt has ended, with this outcome or with one that is on file already."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome


class Agent:
    def __init__(self, context: NodeContext) -> None:
        self.context = context
        self.attempt = context.attempt
        self.children = Children()
        self.ray = RayNode(context, self.children)
        self.storage = StorageCheck(context)
        self.env: dict[str, str] = {}
        self.phase = "starting"
        self.signalled = False
        self._start_deadline = time.monotonic() + context.plan["start_timeout"]
        self._next_look = 0.0

    def run(self) -> None:
        raise NotImplementedError

    def wind_down(self) -> None:
        """What must happen while Ray is still up."""

    def watch(self) -> None:
        """Raises if anything that the cluster depends on has ended."""
        if self.signalled:
            raise AttemptEnded(self.outcome("signalled", "the node was told to end"))
        if not is_alive(self.context.shell):
            raise Lost("the node was lost: its script was killed")
        self.ray.check()
        self.storage.check()

    def report(self, outcome: Outcome) -> None:
        self.attempt.claim(outcome)

    def live(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, self._on_signal)
        outcome = self._run_to_end()
        try:
            if outcome:
                say(f"{outcome.kind}: {outcome.message or outcome.code}")
                with suppress(OSError):
                    self.report(outcome)
            self.wind_down()
        finally:
            self.children.end_all(grace=1.5)
            self.ray.log_copy.catch_up()

    def _run_to_end(self) -> Outcome | None:
        try:
            self.context.prepare()
            workdir = self.context.plan["workdir"]
            try:
                os.chdir(workdir)
            except OSError as error:
                raise Failure(
                    f"cannot enter the working folder {workdir}: {error.strerror}\n"
                    "try: --workdir with a folder that the nodes share"
                ) from None
            self.context.raise_limits()
            self.env = {**self.context.environment(), "PWD": workdir}
            self.storage.begin(self.env)
            self.run()
        except AttemptEnded as over:
            return over.outcome
        except (Failure, OSError) as error:
            return self.outcome("lost" if isinstance(error, Lost) else "failed", str(error))
        except Exception:
            return self.outcome("failed", f"a bug in launcher's agent\n{traceback.format_exc()}")
        return None

    def outcome(self, kind: str, message: str, rank: int | None = None) -> Outcome:
        rank = self.context.rank if rank is None else rank
        return Outcome(kind, FAILURE_CODE, self.phase, rank, message)

    def wait_for(self, condition: Callable[[], object], late: Callable[[], str] | str = "") -> None:
        """With `late`, the wait counts against the start's deadline, and that is the complaint."""
        while True:
            self.children.reap()
            self.watch()
            if condition():
                return
            if late and time.monotonic() > self._start_deadline:
                raise Failure(
                    f"after {self.context.plan['start_timeout']} s, "
                    f"{late if isinstance(late, str) else late()}\n"
                    "try: a longer `start_timeout` in the site profile"
                )
            time.sleep(TICK)

    def look_for_outcome(self) -> None:
        """Sees an end that nobody could tell us of, sparing the shared file system."""
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + (2 if self.phase == "running" else 0.5)
            with suppress(OSError):  # a hiccup of the storage is no reason to end
                if self.attempt.outcome() or (
                    self.context.addition and self.context.joins.outcome()
                ):
                    raise AttemptEnded

    def facts(self) -> dict[str, Any]:
        notices = self.context.folder / "notices"
        lines = notices.read_text().splitlines() if notices.exists() else []
        return {**self.ray.facts, "notices": lines}

    def _on_signal(self, *_: object) -> None:
        self.signalled = True
