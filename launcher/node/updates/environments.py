"""A node's staged environments. It has a second one only while an update replaces the first.

A new environment is on trial until Ray runs in it on every node. The first process to know how
that has gone writes the verdict, and after a failure every node goes back to the one before.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ..host.children import TICK
from ..host.context import NodeContext
from ..protocol.constants import FIRST_ENVIRONMENT, KEPT
from ..protocol.errors import NodeError, overdue
from ..protocol.files import LocalFiles, as_word, publish_text
from ..protocol.outcome import Outcome
from ..protocol.schema import Revision


class Environments:
    """Has node.sh do the work, which alone can see the host; see scripts/node/updates.sh."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._files = LocalFiles(context.cluster.path)
        self._has_others = context.is_restarted
        self._verdict = KEPT if context.environment_id == FIRST_ENVIRONMENT else ""
        self._next_poll = 0.0

    def stage(self, revision: Revision) -> None:
        """Puts the revision's environment beside the running one. Raises NodeError."""
        self._has_others = True
        failure = self._ask(f"stage {revision['environment']}")
        if failure:
            raise NodeError(failure)

    def drop_others(self) -> None:
        if self._has_others:
            self._ask("drop")
            self._has_others = False

    def leave_for(self, environment: str) -> None:
        """Says in which environment the next agent is to run, once this one has exited."""
        publish_text(self._context.updates_dir / "next", environment)

    def verdict_of(self, environment: str) -> str:
        """Returns KEPT, or why the environment has failed, or "" if neither is known yet."""
        return as_word(self._files.read_files(self._verdict_file(environment))[0])

    def has_failed(self) -> bool:
        """Returns whether the running environment has failed its trial."""
        if not self._verdict and time.monotonic() >= self._next_poll:  # it spares shared storage
            self._next_poll = time.monotonic() + 0.5
            with suppress(OSError):
                self._verdict = self.verdict_of(self._context.environment_id)
        return self._verdict not in ("", KEPT)

    def blame(self, outcome: Outcome, node: str) -> bool:
        """Ends the trial with this outcome. Returns False if the cluster has to end instead."""
        if self._verdict == KEPT or outcome.kind not in ("failed", "lost"):
            return False
        self._decide(f"{node}: {outcome.message}")
        return self.has_failed()

    def keep(self) -> bool:
        """Ends the trial with success, unless a node has failed first."""
        self._decide(KEPT)
        if self.has_failed():
            return False
        self._set_for_later_nodes()
        return True

    def _set_for_later_nodes(self) -> None:
        with (self._context.cluster.runtime / "node.env").open("a") as settings:
            print(f"use_update {self._context.environment_id}", file=settings)

    def _decide(self, verdict: str) -> None:
        file = self._verdict_file(self._context.environment_id)
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files.create_file(file, verdict.encode(errors="replace"))
        self._verdict = self.verdict_of(self._context.environment_id)

    def _verdict_file(self, environment: str) -> Path:
        return self._context.cluster.updates / environment / "verdict"

    def _ask(self, request: str) -> str:
        """Returns the script's answer, which is empty if all went well."""
        answer = self._context.updates_dir / "answer"
        answer.unlink(missing_ok=True)
        waiting = answer.with_name("request")
        publish_text(waiting, request)
        limit = self._context.plan["start_timeout"]
        deadline = time.monotonic() + limit
        while not answer.exists():
            if time.monotonic() > deadline:
                raise NodeError(overdue(limit, "this node is still staging the new environment"))
            if waiting.exists():  # the script misses a signal that comes just before it waits
                os.kill(self._context.script_pid, signal.SIGUSR2)
            time.sleep(TICK)
        return as_word(answer.read_bytes())
