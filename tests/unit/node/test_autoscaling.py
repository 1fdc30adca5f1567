"""The autoscaler's decisions, on a made-up clock and with a site that only takes notes."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.config.plan import Resources
from launcher.node.protocol.constants import in_tenths_of_gib
from launcher.node.protocol.errors import NodeError
from launcher.node.protocol.folders import ClusterFolder
from launcher.node.protocol.groups import groups_of
from launcher.node.scaling import host_calls
from launcher.node.scaling.autoscaler import Autoscaler
from launcher.node.scaling.members import Member, Members
from launcher.node.scaling.packing import Bin, is_of_placement_group, judge
from launcher.node.scaling.supply import Outlook
from launcher.util.units import GIB

HEAD = {"CPU": 1}
KINDS = {"cpu": {"CPU": 4}, "gpu": {"CPU": 8, "GPU": 2}}


def bundle(count=1, selector=(), **resources):
    return {"resources": resources, "selector": list(selector), "count": count}


def demand(pending=(), gangs=(), requested=(), nodes=()):
    return {"pending": pending, "gangs": gangs, "requested": requested, "nodes": nodes}


def gang(*bundles, strategy=""):
    return {"bundles": bundles, "strategy": strategy, "name": "ours"}


def node(group, id="", free=None):
    total = KINDS.get(group, HEAD)
    return Bin(group, total, total if free is None else free, {"launcher/group": group}, id)


def verdict(bins=(), room=None, **wanted):
    room = {"cpu": 3, "gpu": 3} if room is None else room
    return judge(demand(**wanted), [node("head", "0"), *bins], [node(name) for name in room], room)


@pytest.mark.parametrize(
    ("pending", "new"),
    [
        ([bundle(CPU=1)], {}),
        ([bundle(6, CPU=1)], {"cpu": 2}),
        ([bundle(1000, CPU=1)], {"cpu": 3}),
        ([bundle(5, GPU=0.5), bundle(8, CPU=1)], {"gpu": 2, "cpu": 2}),
        ([bundle(CPU=6)], {"gpu": 1}),
        ([bundle(CPU=1, selector=[("launcher/group", True, ["gpu"])])], {"gpu": 1}),
        ([bundle(CPU=1, selector=[("launcher/group", False, ["head"])])], {"cpu": 1}),
        ([bundle(3, **{"node:__internal_implicit_resource_a": 1})], {"cpu": 2}),
    ],
)
def test_it_adds_the_smallest_nodes_that_fit_and_gpus_only_for_what_needs_them(pending, new):
    found = verdict(pending=pending)
    assert (found.new, found.unmet) == (new, [])


@pytest.mark.parametrize(
    ("strategy", "count", "new"),
    [
        ("", 3, 1),
        ("spread", 3, 2),
        ("pack", 4, 1),
        ("spread", 5, 4),
        ("spread", 8, 0),
        ("pack", 9, 0),
    ],
)
def test_a_placement_group_gets_all_its_nodes_or_none(strategy, count, new):
    found = verdict(gangs=[gang(*count * [bundle(CPU=1)], strategy=strategy)])
    assert found.new.total() == new
    assert found.unmet == ([] if new else [f"a placement group of {count} x {{CPU: 1}}"])


def test_demand_that_only_waits_for_its_turn_is_not_called_unmet():
    busy = [node("gpu", "1.0", free={})]
    pending = [bundle(GPU=1), bundle(7, GPU=3)]
    found = verdict(busy, {"gpu": 0}, pending=pending, gangs=[gang(bundle(GPU=2))])
    assert (found.new, found.unmet) == ({}, ["{GPU: 3}"])
    assert found.waiting == ["a placement group of {GPU: 2}", "{GPU: 1}"]


@pytest.mark.parametrize(("cpus", "trials", "new"), [(5, 1, 1), (1, 1, 1), (1, 4, 2), (20, 1, 3)])
def test_a_placement_group_with_a_gpu_may_use_the_cpus_of_its_nodes(cpus, trials, new):
    """RLlib asks for such groups, and the head's only CPU is taken."""
    gangs = trials * [gang(*cpus * [bundle(CPU=1)], bundle(GPU=1))]
    found = judge(demand(gangs=gangs), [node("head", "0", free={})], [node("gpu")], {"gpu": 3})
    assert (found.new, found.unmet, found.waiting) == ({"gpu": new}, [], [])


def test_a_group_without_gpus_that_fits_the_head_waits_for_it_and_says_so():
    wanted = demand(gangs=[gang(bundle(CPU=1))])
    found = judge(wanted, [node("head", "0", free={})], [node("gpu")], {"gpu": 3})
    assert (found.new, found.waiting) == ({}, ["a placement group of {CPU: 1}"])


def test_the_lost_bundle_of_a_spread_group_gets_no_node_that_has_a_sibling():
    lost = [gang(bundle(CPU=2), strategy="spread")]
    assert verdict([replace(node("cpu", "1"), gangs=["ours"])], gangs=lost).new == {"cpu": 1}
    assert verdict([replace(node("cpu", "1"), gangs=["other"])], gangs=lost).new == {}


@given(st.integers(80 << 20, 1 << 42))
def test_a_heap_is_one_that_ray_data_does_not_round_up(heap):
    rounded = in_tenths_of_gib(heap)
    assert heap - 0.11 * GIB < rounded <= heap
    assert heap < GIB / 10 or int(round(rounded / GIB, 1) * GIB) == rounded


def test_request_resources_counts_busy_nodes_and_keeps_idle_ones():
    bins = [node("cpu", "1.0", free={}), node("cpu", "1.1"), node("cpu", "1.2"), node("cpu")]
    found = verdict(bins, requested=[bundle(9, CPU=1)])
    assert (found.new, found.needed, found.spare) == ({}, {"0", "1.0", "1.1"}, {"cpu": 1})


def test_only_rays_own_names_are_taken_for_a_placement_groups():
    assert is_of_placement_group(f"CPU_group_0_{'a1' * 18}")
    assert is_of_placement_group(f"bundle_group_{'a1' * 18}")
    assert not is_of_placement_group("my_group_1")


BUNDLES = st.builds(
    lambda count, cpus, gpus: bundle(count, CPU=cpus, **({"GPU": gpus} if gpus else {})),
    st.integers(1, 30),
    st.sampled_from([0.1, 1, 3, 9]),
    st.sampled_from([0, 0, 0.25, 1, 3]),
)


@given(st.lists(BUNDLES, max_size=4), st.integers(0, 5), st.integers(0, 5))
def test_once_its_nodes_are_coming_the_same_demand_adds_and_withdraws_none(pending, cpu, gpu):
    room = {"cpu": cpu, "gpu": gpu}
    first = verdict(room=room, pending=pending)
    assert all(first.new[name] <= room[name] for name in room)
    left = {name: room[name] - first.new[name] for name in room}
    second = verdict([node(name) for name in first.new.elements()], left, pending=pending)
    assert (second.new, second.spare) == ({}, {})


class Site:
    """One autoscaled group of at most three nodes with 4 CPUs, the first of which is required."""

    def __init__(self):
        asked = Resources(nodes=2, max_nodes=4, cpus=4, gpus=0, memory=8 << 30, time=None)
        self.members = Members("head")
        self.coming = Counter()
        self.calls = []
        self.refusal = None
        self.idle = {}
        self.now = 0
        groups = groups_of(msgspec.to_builtins(asked))[1:]
        self.autoscaler = Autoscaler(
            groups, self.members, self, staged_bytes=0, scale_down_after=60
        )

    def join(self, id, idle, rank=None):
        def send_message(**message):
            self.calls += [(self.now, "drain", id)] if "leave_if_idle" in message else []

        request = {"id": id, "name": id, "group": "workers", "rank": rank, "via": ""}
        member = Member(SimpleNamespace(send_message=send_message), request)
        member.facts = {"ray_id": id}
        self.members.admit(member)
        self.idle[id] = idle

    def run(self, seconds, **wanted):
        for _ in range(seconds):
            state = {"is_head": False, "total": {"CPU": 4}, "free": {"CPU": 4}, "labels": {}}
            state["gangs"] = []
            nodes = [{**state, "id": id, "idle_seconds": idle} for id, idle in self.idle.items()]
            self.autoscaler.step(demand(nodes=nodes, **wanted), self.now)
            self.now += 1

    def look(self, members, now):
        return Outlook(self.coming.copy(), set())

    def add(self, group, count, members):
        self.calls.append((self.now, "add", count))
        if self.refusal:
            raise NodeError(self.refusal)
        self.coming[group.name] += count
        return count

    def withdraw(self, group, count, members):
        self.calls.append((self.now, "withdraw", count))
        self.coming[group.name] -= count
        return count

    def can_release(self, member, members):
        return True


def test_a_short_burst_adds_nothing_and_a_short_lull_withdraws_nothing():
    site = Site()
    for seconds, tasks in ((2, 8), (1, 0), (10, 8), (10, 0), (10, 8), (20, 0)):
        site.run(seconds, pending=[bundle(tasks, CPU=1)] if tasks else [])
    assert site.calls == [(6, "add", 2), (48, "withdraw", 2)]


def test_after_each_refusal_it_waits_twice_as_long_and_says_why():
    site = Site()
    site.refusal = "no budget"
    site.run(3600, pending=[bundle(CPU=1)])
    times = [now for now, _, _ in site.calls]
    pauses = [later - earlier - 3 for earlier, later in pairwise(times)]
    assert pauses == [30, 60, 120, 240, 480, 900, 900]
    said = site.members.listing({"id": "0"})["autoscaling"][0]
    assert said == "cannot add 1 node of the group workers, and tries again in 30 s: no budget"


def test_the_idlest_node_goes_first_and_a_required_or_requested_one_stays():
    site = Site()
    site.join("1", idle=900, rank=1)
    for id, idle in (("1.0", 70), ("1.1", 500), ("1.2", 59)):
        site.join(id, idle)
    site.run(1, requested=[bundle(12, CPU=1)])
    site.run(30)
    # Ray has refused here, since the nodes stay. It is asked again only after a while.
    assert site.calls == [(0, "drain", "1.1"), (1, "drain", "1.0"), (30, "drain", "1.1")]


def test_a_node_on_which_a_command_runs_is_not_idle_whatever_ray_says():
    site = Site()
    site.join("1.0", idle=900)
    site.members.all()[0].worked_at = 100
    site.run(161)
    assert site.calls == [(160, "drain", "1.0")]


def test_calls_to_the_scheduler_stay_within_their_rate(tmp_path, monkeypatch):
    attempt = ClusterFolder(tmp_path).attempt(1)
    attempt.path.mkdir(parents=True)
    clock = SimpleNamespace(now=0)

    def answer(seconds):
        clock.now += 1
        attempt.answer.write_text(f"{attempt.call.read_text().split()[0]}\n0\n7\n")

    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=answer)
    monkeypatch.setattr(host_calls, "time", fake_time)
    calls = host_calls.HostCalls(attempt, is_rationed=True)
    times = []
    while clock.now < 300:
        clock.now += 1
        if calls.may_call():
            times.append(clock.now)
            assert calls.call("find", 1) == "7"
    assert max(sum(start <= each < start + 60 for each in times) for start in times) == 10


def test_a_demand_that_waits_for_a_minute_at_the_groups_max_is_named_once():
    site = Site()
    site.run(59, pending=[bundle(100, CPU=1)])
    assert not any("waits its turn" in event for event in site.members._autoscaling)
    site.run(100, pending=[bundle(100, CPU=1)])
    assert sum("{CPU: 1} waits its turn" in event for event in site.members._autoscaling) == 1
