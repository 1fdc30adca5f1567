"""Grows and shrinks a cluster with Ray's demand. It is a thread of the head's agent."""

from __future__ import annotations

import re
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Callable

from ..protocol.constants import (
    AUTOSCALER_ACTS,
    GROUP_LABEL,
    HEAD_GROUP,
    WORKER_OVERHEAD,
    in_tenths_of_gib,
    split_memory,
)
from ..protocol.errors import NodeError
from ..protocol.groups import Group
from ..protocol.log import log
from ..protocol.schema import Demand, RayNodeState
from .members import Member, Members
from .packing import Bin, Verdict, is_of_placement_group, judge
from .supply import NodeSupply

_GROW_SECONDS = 3  # a burst of short tasks is over sooner than any node could come
_WITHDRAW_SECONDS = 15  # a place in the queue is worth keeping through a short lull
_UNMET_SECONDS = 5
_WAITING_SECONDS = 60
_UNMET = "no group of this cluster can meet the demand for {}"
_WAITING = (
    AUTOSCALER_ACTS + "the demand for {} waits its turn, as each group that could take it is at "
    "its max, has just failed, or has GPUs that it does not need"
)
_ASK_AGAIN_SECONDS = 30  # after Ray has refused to drain a node
_FIRST_BACKOFF_SECONDS = 30
_LONGEST_BACKOFF_SECONDS = 15 * 60
_MOST_UNMET_SAID = 20


@dataclass
class _GroupState:
    group: Group
    offer: Bin  # an empty node; it is a guess until one has been seen
    short_since: float | None = None
    spare_since: float | None = None
    backoff: float = 0
    paused_until: float = 0


class Autoscaler:
    def __init__(
        self,
        groups: list[Group],
        members: Members,
        supply: NodeSupply,
        *,
        staged_bytes: int,
        scale_down_after: int,
    ) -> None:
        self._states = {each.name: _GroupState(each, _guess(each, staged_bytes)) for each in groups}
        self._members = members
        self._supply = supply
        self._scale_down_after = scale_down_after
        self._seen: set[str] = set()
        self._asked_to_leave: dict[str, float] = {}
        self._unmet_since: dict[str, float] = {}
        self._unmet_said: set[str] = set()

    def start(self, read_demand: Callable[[], Demand | None], stop: threading.Event) -> None:
        threading.Thread(target=self._run, args=(read_demand, stop), daemon=True).start()

    def step(self, demand: Demand, now: float) -> None:
        """Makes one round of decisions. `now` is in seconds, on any steady clock."""
        members = self._members.all()
        outlook = self._supply.look(self._members, now)
        for name in outlook.failed:
            self._back_off(self._states[name], now)
        bins, idle = self._bins(demand, members, outlook.coming)
        held = outlook.coming + Counter(each.group for each in members if each.is_up)
        scaled = [state for state in self._states.values() if state.group.most]
        verdict = judge(
            demand,
            bins,
            offers=[state.offer for state in scaled],
            room={state.group.name: state.group.most - held[state.group.name] for state in scaled},
            paused=[state.group.name for state in scaled if now < state.paused_until],
        )
        self._say_unmet(verdict, now)
        self._drain_idle(idle, verdict, now)
        for state in scaled:
            self._grow(state, verdict.new[state.group.name], now)
            self._withdraw(state, verdict.spare[state.group.name], now)

    def _run(self, read_demand: Callable[[], Demand | None], stop: threading.Event) -> None:
        while not stop.wait(1):
            try:
                demand = read_demand()
                if demand:
                    self.step(demand, time.monotonic())
            except Exception as error:  # the cluster goes on at the size that it has
                log(traceback.format_exc())
                self._members.note(f"autoscaling is held up: {error}", once=True)
                stop.wait(_FIRST_BACKOFF_SECONDS)

    def _bins(
        self, demand: Demand, members: list[Member], coming: Counter[str]
    ) -> tuple[list[Bin], list[tuple[Member, float]]]:
        """Returns the nodes in the order in which to fill them, and how long each is idle for."""
        by_ray_id = {node["id"]: node for node in demand["nodes"]}
        bins = [_live(HEAD_GROUP, "0", node) for node in demand["nodes"] if node["is_head"]]
        coming = coming.copy()
        found = []
        for member in members:
            if member.is_up and member.facts and not member.draining:
                node = by_ray_id.get(member.facts["ray_id"])
                if node:
                    found.append((member, node))
                    self._learn_from(member, node)
                else:  # it is newer than this report of Ray's
                    coming[member.group] += 1
        # Demand fills the nodes that stay anyway, and then the busiest, so the idlest are left.
        found.sort(key=lambda pair: (not pair[0].is_required, pair[1]["idle_seconds"]))
        bins += [_live(member.group, member.id, node) for member, node in found]
        bins += [self._states[name].offer.copy(is_empty=True) for name in coming.elements()]
        return bins, [(member, node["idle_seconds"]) for member, node in reversed(found)]

    def _learn_from(self, member: Member, node: RayNodeState) -> None:
        """Takes a group's new node as the model of its next, and as a sign that nodes do come."""
        if member.id in self._seen:
            return
        self._seen.add(member.id)
        state = self._states[member.group]
        total = {name: amount for name, amount in node["total"].items() if _is_of_any_node(name)}
        labels = {key: value for key, value in node["labels"].items() if key != "ray.io/node-id"}
        state.offer = Bin(member.group, total, total, {**labels, GROUP_LABEL: member.group})
        state.backoff = 0

    def _grow(self, state: _GroupState, count: int, now: float) -> None:
        state.short_since = _since(state.short_since, count > 0, now)
        if state.short_since is None or now < state.short_since + _GROW_SECONDS:
            return
        try:
            asked = self._supply.add(state.group, count, self._members)
        except (NodeError, OSError) as error:
            self._back_off(state, now)
            self._members.note(
                f"cannot add {_nodes(count, state.group)}, and tries again in "
                f"{state.backoff:.0f} s: {error}"
            )
            return
        if asked:
            self._members.note(f"{AUTOSCALER_ACTS}asked for {_nodes(asked, state.group)}")

    def _withdraw(self, state: _GroupState, count: int, now: float) -> None:
        state.spare_since = _since(state.spare_since, count > 0, now)
        if state.spare_since is None or now < state.spare_since + _WITHDRAW_SECONDS:
            return
        withdrawn = self._supply.withdraw(state.group, count, self._members)
        if withdrawn:
            nodes = _nodes(withdrawn, state.group)
            self._members.note(f"{AUTOSCALER_ACTS}withdrew the request for {nodes}")

    def _drain_idle(self, idle: list[tuple[Member, float]], verdict: Verdict, now: float) -> None:
        for member, seconds in idle:
            may_go = self._states[member.group].group.most and not member.is_required
            seconds = min(seconds, now - member.worked_at)  # Ray knows nothing of `exec`
            is_due = self._scale_down_after and seconds >= self._scale_down_after
            if not (may_go and is_due) or member.id in verdict.needed:
                continue
            may_ask = now >= self._asked_to_leave.get(member.id, now)
            if may_ask and self._supply.can_release(member, self._members):
                self._asked_to_leave[member.id] = now + _ASK_AGAIN_SECONDS
                member.send_message(leave_if_idle=True)

    def _say_unmet(self, verdict: Verdict, now: float) -> None:
        """Says once of each demand that lasts why no node is asked for."""
        delays = {_UNMET.format(shape): _UNMET_SECONDS for shape in verdict.unmet}
        delays.update({_WAITING.format(shape): _WAITING_SECONDS for shape in verdict.waiting})
        self._unmet_since = {text: self._unmet_since.get(text, now) for text in delays}
        for text, since in self._unmet_since.items():
            is_news = text not in self._unmet_said and len(self._unmet_said) < _MOST_UNMET_SAID
            if is_news and now >= since + delays[text]:
                self._unmet_said.add(text)
                self._members.note(text)

    def _back_off(self, state: _GroupState, now: float) -> None:
        doubled = max(_FIRST_BACKOFF_SECONDS, 2 * state.backoff)
        state.backoff = min(doubled, _LONGEST_BACKOFF_SECONDS)
        state.paused_until = now + state.backoff


def _guess(group: Group, staged_bytes: int) -> Bin:
    """Returns what Ray would have on a node of a group that has had none yet."""
    asked = group.resources
    store, heap = split_memory(asked["memory"], staged_bytes, WORKER_OVERHEAD, asked["memory"])
    total: dict[str, float] = {
        "CPU": asked["cpus"],
        "GPU": asked["gpus"],
        "memory": in_tenths_of_gib(heap + store - (asked["object_store"] or store)),
        "object_store_memory": asked["object_store"] or store,
        **asked["custom"],
    }
    labels = {GROUP_LABEL: group.name}
    # Ray names a GPU by the word in its name that has both letters and digits, such as A100.
    model = re.search(r"[A-Z]+[0-9]+[A-Z]*", asked["gpu_model"].upper())
    if model:
        total[f"accelerator_type:{model[0]}"] = 1
        labels["ray.io/accelerator-type"] = model[0]
    return Bin(group.name, total, total, labels)


def _live(group: str, id: str, node: RayNodeState) -> Bin:
    labels = {GROUP_LABEL: group, **node["labels"]}
    return Bin(group, node["total"], node["free"], labels, id, gangs=node["gangs"])


def _is_of_any_node(resource: str) -> bool:
    """Whether a resource is neither a node's own address nor a placement group's."""
    return not resource.startswith("node:") and not is_of_placement_group(resource)


def _since(began: float | None, holds: bool, now: float) -> float | None:
    if not holds:
        return None
    return now if began is None else began


def _nodes(count: int, group: Group) -> str:
    return f"{count} {'node' if count == 1 else 'nodes'} of the group {group.name}"
