"""The three clocks that can end a cluster: its walltime, its owner's lease and its idle timeout."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Callable

from ..access.services import jupyter_settings_file
from ..host.children import Child, Children, processes_handling
from ..host.context import NodeContext
from ..protocol.constants import RELEASED
from ..protocol.files import load
from ..protocol.log import log
from ..ray.ray_node import agent_command

_RETRY_SECONDS = 20


class Walltime:
    """Knows when the cluster's time ends, and warns the command beforehand."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self.warned = False
        self.end = context.deadline
        self.warning_time = self.end - context.plan["warn_before"] if self.end else math.inf
        self._next_scan = 0.0
        self._signalled: set[int] = set()

    def is_over(self) -> bool:
        """Returns whether the head must end the attempt, rather than leave that to a scheduler."""
        is_heads_task = self._context.may_restart or not self._context.plan["queued"]
        return is_heads_task and time.time() > (self.end or math.inf)

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that tell the command and its tasks of the deadline."""
        attempt = self._context.attempt
        variables = {"LAUNCHER_ATTEMPT": str(attempt.number)}
        if self.end:
            variables["LAUNCHER_DEADLINE"] = str(int(self.end))
            variables["LAUNCHER_WARNING_FILE"] = str(attempt.warning)
        return variables

    def warn_when_due(self, command: Child | None, tell_workers: Callable[[], None]) -> None:
        """Near the end, creates the warning file and sends SIGUSR1 to processes that handle it."""
        now = time.time()
        if now < max(self.warning_time, self._next_scan):
            return
        if not self.warned:
            self.warned = True
            log("the walltime is near")
            tell_workers()
        with suppress(OSError):  # the next scan tries again
            if not self._context.attempt.warning.exists():
                self._context.attempt.warning.touch()
        # SIGUSR1 kills a process that has no handler, and one may install its handler later.
        self._next_scan = now + 1
        handling = processes_handling(signal.SIGUSR1, command.pid) if command else []
        for pid in set(handling) - self._signalled:
            self._signalled.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGUSR1)


class Lease:
    """Runs out when the owner has not renewed it for `seconds`. With 0, it never does.

    It watches for a value to change, so the clocks of the two hosts need not agree.
    """

    def __init__(self, seconds: int, read_renewal: Callable[[], str], age: float = 0) -> None:
        """`read_renewal` gives that value. `age` is how old it was when the job began."""
        self._seconds = seconds
        self._read_renewal = read_renewal
        self._left = max(seconds - age, seconds / 2) if seconds else math.inf
        if seconds:
            threading.Thread(target=self._watch, daemon=True).start()

    @property
    def has_run_out(self) -> bool:
        """A renewal undoes this, as when the owner's laptop wakes up."""
        return self._left <= 0

    def _watch(self) -> None:
        seen = None
        pause = self._seconds / 20
        while True:
            try:
                renewal = self._read_renewal()
            except OSError:  # what keeps us from reading may keep the owner from writing
                self._left = max(self._left, self._seconds / 2)
            else:
                if renewal == RELEASED:
                    self._left = math.inf
                    return
                if seen not in (None, renewal):
                    self._left = self._seconds
                seen = renewal
            time.sleep(pause)
            self._left -= pause


class IdleTimeout:
    """Decides when the cluster has had no work for `seconds`. With 0, it never has.

    `query` names the function of ray_queries.py that says what counts as work. Ray remembers its
    last activity, so it is asked only when the timeout could have passed.
    """

    def __init__(self, context: NodeContext, children: Children, seconds: int, query: str) -> None:
        self._children = children
        self._seconds = seconds
        self._query = query
        self._report = context.socket_dir / f"{query}.json"
        self._jupyter = jupyter_settings_file(context)
        self._probe: Child | None = None
        self._due = 0.0
        self._probed_at = 0.0
        self.touch()

    def touch(self) -> None:
        """Restarts the timeout."""
        self._due = time.monotonic() + self._seconds

    def is_over(self, env: dict[str, str], dashboard: str) -> bool:
        """Returns whether the timeout has passed. Never blocks: a child process asks Ray."""
        now = time.monotonic()
        if not self._seconds:
            return False
        if not self._probe:
            if now > self._due:
                argv = agent_command(self._query, dashboard, str(self._report), str(self._jupyter))
                self._probe = self._children.spawn(argv, env=env)
                self._probed_at = now
            return False
        if self._probe.code is None:
            return False
        quiet = None if self._probe.code else load(self._report)
        self._probe = None
        if quiet is None:  # when Ray cannot be asked, the cluster keeps running
            self._due = max(self._due, now + _RETRY_SECONDS)
            return False
        self._due = max(self._due, self._probed_at + self._seconds - quiet)
        return self._due <= self._probed_at
