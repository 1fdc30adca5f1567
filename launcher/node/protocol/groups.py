"""A cluster's groups of nodes, with the ranks and the jobs of the nodes that they begin with."""

from __future__ import annotations

from typing import Collection, NamedTuple

from .constants import HEAD_GROUP, UNNAMED_GROUP
from .schema import Resources


class Group(NamedTuple):
    """Ranks count the head, then the unnamed workers, and then each named group."""

    name: str
    ranks: range  # of the nodes that it begins with
    most: int  # the nodes that autoscaling may bring it to; 0 if it is not autoscaled
    resources: Resources
    has_own_job: bool = False  # whether its first nodes come in a further job, not the head's

    def ranks_but(self, absent: Collection[int]) -> list[int]:
        return [rank for rank in self.ranks if rank not in absent]


def groups_of(asked: Resources) -> list[Group]:
    """Returns the head, the unnamed workers and each named group. A group can be empty."""
    head_job = asked["head_job"]
    ranks = range(1, asked["nodes"])
    groups = [
        Group(HEAD_GROUP, range(1), 0, head_job or asked),
        Group(
            UNNAMED_GROUP, ranks, max(0, asked["max_nodes"] - 1), asked, bool(head_job and ranks)
        ),
    ]
    for name, own in asked["groups"].items():
        ranks = range(ranks.stop, ranks.stop + own["nodes"])
        groups.append(Group(name, ranks, own["max_nodes"], own, bool(ranks)))
    return groups


def first_node_count(groups: list[Group]) -> int:
    """Returns the number of nodes that a cluster begins with."""
    return groups[-1].ranks.stop
