"""The head's decisions about its workers: when they are late, and when their loss is the end."""

from __future__ import annotations

from contextlib import suppress

from ..protocol.errors import overdue
from ..protocol.outcome import STOPPED, Outcome
from ..scaling.members import Members
from ..scaling.supply import NodeSupply

# A node that is stuck in a step of its own says more than the head could, so it gets there first.
_MARGIN_SECONDS = 10


class Supervisor:
    """It has no clock and no process of its own. Every `now` is in seconds, on one steady clock."""

    def __init__(
        self, first_ranks: list[int], members: Members, supply: NodeSupply, start_timeout: int
    ) -> None:
        """`first_ranks` are those of the workers that the cluster begins with."""
        self._first_ranks = first_ranks
        self._members = members
        self._supply = supply
        self._start_timeout = start_timeout
        self.stop_requested = False
        self._awaits_ray = False
        self._waiting_since: float | None = None
        self._next_look = 0.0

    def begin_wait(self, now: float, for_ray: bool) -> None:
        """Begins to wait for the first workers: until they connect, or until their Ray is up."""
        self._awaits_ray = for_ray
        self._waiting_since = now

    def is_wait_over(self) -> bool:
        if not self._awaited_ranks():
            self._waiting_since = None
        return self._waiting_since is None

    def check(self, phase: str, now: float) -> Outcome | None:
        """Returns the attempt's outcome, if it has to end."""
        if self.stop_requested:
            return STOPPED
        lost = [member for member in self._members.all() if member.gone and member.is_required]
        if lost or (phase == "starting" and now >= self._next_look):
            self._next_look = now + 1
            with suppress(OSError):  # a node's own job may know more than its broken connection
                if outcome := self._supply.failure_of_first_nodes(is_ready=phase == "running"):
                    return outcome
        if lost:
            message = f"the node was lost: {lost[0].gone}"
            return Outcome("lost", phase=phase, rank=lost[0].rank, message=message)
        return self._check_deadline(phase, now)

    def _check_deadline(self, phase: str, now: float) -> Outcome | None:
        if self._waiting_since is None:
            return None
        if self._supply.are_first_nodes_queued:  # a wait in the queue has no deadline
            self._waiting_since = now
        limit = self._start_timeout + _MARGIN_SECONDS
        late = self._awaited_ranks() if now > self._waiting_since + limit else []
        if not late:
            return None
        what = f"{len(late)} of {len(self._first_ranks)} workers have not joined"
        names = ", ".join(filter(None, map(self._supply.node_name, late)))
        message = overdue(limit, f"{what}: {names}" if names else what)
        return Outcome("failed", phase=phase, rank=late[0], message=message)

    def _awaited_ranks(self) -> list[int]:
        found = ((rank, self._members.get(rank)) for rank in self._first_ranks)
        return [rank for rank, each in found if not each or (self._awaits_ray and not each.facts)]
