"""A cluster's groups of workers, and the ranks and jobs of the nodes that they begin with."""

from __future__ import annotations

from typing import NamedTuple

from .constants import HEAD_GROUP, UNNAMED_GROUP
from .schema import Resources


class Group(NamedTuple):
    """Ranks count the head, then the unnamed workers, and then each named group."""

    name: str
    ranks: range  # of the nodes that it begins with
    most: int  # the nodes that autoscaling may bring it to; 0 if it is not autoscaled
    resources: Resources

    @property
    def first_slot(self) -> int:
        """On one host, the head has the unnamed workers' slot 0."""
        return 1 if self.name == UNNAMED_GROUP else 0


class GroupJob(NamedTuple):
    """The job in added/NUMBER, which brings a group its first nodes."""

    number: int
    group: Group


def worker_groups(asked: Resources) -> list[Group]:
    unnamed = Group(UNNAMED_GROUP, range(1, asked["nodes"]), max(0, asked["max_nodes"] - 1), asked)
    groups = [unnamed]
    for name, own in asked["groups"].items():
        first = groups[-1].ranks.stop
        groups.append(Group(name, range(first, first + own["nodes"]), own["max_nodes"], own))
    return groups


def resources_of(asked: Resources, group: str) -> Resources:
    if group == HEAD_GROUP:
        return asked["head_job"] or asked
    return asked["groups"].get(group, asked)


def group_jobs(asked: Resources, attempt: int) -> list[GroupJob]:
    """Returns an attempt's jobs. Workers that are like the head share its job, and have none."""
    unnamed, *named = worker_groups(asked)
    groups = [group for group in ([unnamed, *named] if asked["head_job"] else named) if group.ranks]
    first = (attempt - 1) * len(groups) + 1
    return [GroupJob(number, group) for number, group in enumerate(groups, first)]
