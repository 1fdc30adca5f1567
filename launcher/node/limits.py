"""The three clocks that can end a cluster: its walltime, its owner's lease and its idle timeout."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from .attempt import load
from .children import Child, Children, catchers_of
from .constants import RELEASED
from .context import NodeContext, say
from .ray_node import own_program

_RETRY_SECONDS = 20


class Walltime:
    def __init__(self, context: NodeContext) -> None:
        self._context, self.warned = context, False
        limit, plan = context.resources["time"], context.plan
        self.end: float | None = None
        self._own_end, self._next_look = float("inf"), 0.0
        self._signalled: set[int] = set()
        if limit:
            began = load(context.attempt.started) or time.time()
            self.end = began + limit
            scheduled_end = os.environ.get(plan["end_time_variable"])
            if plan["queued"] and scheduled_end:
                self.end = min(self.end, float(scheduled_end))
            if not plan["queued"]:
                self._own_end = self.end
            elif context.may_restart:  # ahead of the scheduler, which says less about why
                self._own_end = self.end = self.end - min(10, limit / 10)

    def is_over(self) -> bool:
        return time.time() > self._own_end

    def variables(self) -> dict[str, str]:
        if not self.end:
            return {}
        file = str(self._context.attempt.warning)
        return {"LAUNCHER_DEADLINE": str(int(self.end)), "LAUNCHER_WARNING_FILE": file}

    def warn_when_due(self, command: Child) -> None:
        now = time.time()
        if not self.end or now < max(self.end - self._context.plan["warn_before"], self._next_look):
            return
        if not self.warned:
            self.warned = True
            say(f"warning the command: {self.end - now:.0f} s are left")
            with suppress(OSError):
                self._context.attempt.warning.touch()
        # SIGUSR1 would kill a process that does not expect it, and one may come to expect it later.
        self._next_look = now + 1
        for pid in set(catchers_of(signal.SIGUSR1, command.pid)) - self._signalled:
            self._signalled.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGUSR1)


class Lease:
    """Goes by changes of the owner's mark, so that no two hosts' clocks need agree."""

    def __init__(self, seconds: int, read_mark: Callable[[], str], age: float = 0) -> None:
        """`age` is how old the mark was when the job began."""
        self._seconds, self._read_mark = seconds, read_mark
        self._left = max(seconds - age, seconds / 2)
        self.has_run_out = False
        if seconds:
            threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        seen, pause = None, self._seconds / 20
        while self._left > 0:
            try:
                mark = self._read_mark()
            except OSError:  # what keeps us from reading may keep the owner from writing
                self._left = max(self._left, self._seconds / 2)
            else:
                if mark == RELEASED:
                    return
                if seen not in (None, mark):
                    self._left = self._seconds
                seen = mark
            time.sleep(pause)
            self._left -= pause
        self.has_run_out = True


class Idleness:
    """Asks Ray only when the timeout could have passed, since Ray remembers its last activity."""

    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context, self._children = context, children
        self._seconds: int = context.plan["idle_timeout"]
        self._report = context.short / "activity.json"
        self._probe: Child | None = None
        self._users: list[object] = []
        self._due = self._asked = 0.0
        self.touch()

    def touch(self) -> None:
        self._due = time.monotonic() + self._seconds

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users.append(None)
        try:
            yield
        finally:
            self.touch()
            self._users.pop()

    def is_over(self, env: dict[str, str], dashboard: str) -> bool:
        now = time.monotonic()
        if not self._seconds:
            return False
        if not self._probe:
            if now > self._due and not self._users:
                argv = own_program("activity", dashboard, str(self._report))
                self._probe, self._asked = self._children.spawn(argv, env=env), now
            return False
        if self._probe.code is None:
            return False
        failed, self._probe = self._probe.code, None
        quiet = None if failed else load(self._report)
        if quiet is None:  # in doubt it stays
            self._due = max(self._due, now + _RETRY_SECONDS)
            return False
        self._due = max(self._due, self._asked + self._seconds - quiet)
        return self._due <= self._asked and not self._users
