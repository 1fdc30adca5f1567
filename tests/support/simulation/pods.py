"""Stand-ins for the programs in the pods. What the head saves, and how, is launcher's own code."""

import itertools
import json
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import msgspec

from launcher.node.pod.api import retry_api
from launcher.node.pod.head import PodHead
from launcher.node.pod.record import PodRecord
from launcher.node.pod.supply import ReplicaSupply
from launcher.node.protocol.errors import NodeError
from launcher.node.protocol.folders import ClusterFolder
from launcher.node.protocol.groups import first_node_count, groups_of
from launcher.node.protocol.outcome import Outcome
from launcher.node.protocol.pod_layout import CLUSTER
from launcher.node.protocol.pod_results import Report
from launcher.node.protocol.pod_state import key_of, latest_attempt
from simulation.nodes import Head, Worker


class HandedOver(Exception):
    pass


class Saver(PodHead):
    """The part of a head pod that keeps its record, with its files in memory."""

    def __init__(self, container, attempt, plan):
        self._container, self._world = container, container.run.world
        self.attempt = attempt
        self.context = SimpleNamespace(plan=plan)
        self._record = PodRecord(
            attempt, plan, partial(container.kuberay.call_from_pod, container.run)
        )
        self._walltime = SimpleNamespace(end=None)
        self._results = SimpleNamespace(report=Report())
        self._is_first = self._restarted = self.runs_again = False
        self._files = {}
        self._is_saving = self._has_news = self._is_ending = False

    def run_attempt(self):
        run, world = self._container.run, self._world
        self._is_first, outcome = retry_api(self._record.begin)
        head = None
        if not (outcome or self._is_first):
            outcome = Outcome("lost", rank=0, message="its pod was replaced")
        if not outcome:
            run.attempt_starts(self.attempt.number)
            world.note("has started", "started")
            retry_api(self._extend_timer)
            world.spawn(f"{self._container.name} (saver)", self._save_news)
            head = self._new_head()
            outcome = head.run_to_end()
        self.publish(self.attempt.outcome, outcome.encode())
        run.command_ends()
        world.pause(0, 1)
        self._stop_saving()
        if head:
            head.stop_ray()
        self._save_final_record()
        # Only a forced `down` may take the token away first.
        if head and outcome.kind == "exited" and not (run.is_forced and run.ending):
            run.require(not run.ending or run.ending.cause == "command", "its exit was lost")
            run.exit_code = None if run.is_forced else outcome.code

    def publish(self, file, data):
        self._files[key_of(file)] = data.decode()
        self._has_news = True
        self._world.changed()

    def has_outcome(self):
        return False

    def outcome_of_signal(self, head):
        if head.phase == "starting":
            self._stop_saving()
            with suppress(NodeError):
                retry_api(self._extend_timer_for_restart, 5)
                self._container.run.may_go_back = True
                if retry_api(self._record.hand_over, 5):
                    raise HandedOver
        return Outcome("lost", phase=head.phase, rank=0, message="its pod was deleted")

    def _new_head(self):
        container = self._container
        groups = groups_of(self.context.plan["resources"])
        supply = ReplicaSupply(self._record, groups)
        absent = retry_api(self._record.ranks_sent_away)
        if self.attempt.number > 1:  # a restart keeps its pods, even one that was being drained
            container.run.most_nodes += len(absent)
        head = Head(container.run, self.attempt, supply, self, container.name, absent)
        container.agent = head
        head.signalled = container.is_terminated
        head.free_ranks = {group.name: iter(group.ranks_but(absent)) for group in groups}
        head.later_numbers = itertools.count(first_node_count(groups))
        container.kuberay.heads[container.run.plan.job_name] = head
        return head

    def _save_news(self):
        world, process = self._world, self._container.process
        while world.wait_for(lambda: self._has_news or self._is_ending):
            world.pause(0, 0.2)
            if self._is_ending or process.is_over:
                return
            self._is_saving, self._has_news = True, False
            try:
                self._record.save(self._state_files())
            except OSError:
                self._has_news = True
            self._is_saving = False
            world.changed()
            world.sleep(1 if self._has_news else 0)

    def _stop_saving(self):
        self._is_ending = True
        self._world.wait_for(lambda: not self._is_saving)

    def _state_files(self):
        return dict(self._files)

    def _archive_steps(self):
        return []


def run_head(container):
    """Follows node/pod/entry.py."""
    world = container.run.world
    plan = json.loads(msgspec.json.encode(container.run.plan))
    with suppress(HandedOver, NodeError):
        while not container.is_terminated:
            first = Saver(container, ClusterFolder(CLUSTER).attempt(1), plan)
            saver = Saver(container, latest_attempt(retry_api(first._record.saved)), plan)
            saver.run_attempt()
            world.wait_for(lambda: container.is_terminated or saver.runs_again)  # noqa: B023
            world.pause(0.5, 8)


def run_worker(container):
    world, run = container.run.world, container.run
    worker = container.agent = Worker(world, container.name, container.group)

    def live_head():
        head = container.kuberay.heads.get(run.plan.job_name)
        is_live = head and head.is_listening and head.phase in ("starting", "running")
        return head if is_live and not head.is_gone else None

    while world.wait_for(lambda: container.is_terminated or live_head()) is not True:
        head = live_head()
        container.on_kill = partial(worker.hang_up, head)
        rank = next(head.free_ranks[container.group], None)
        reason = worker.serve(head, str(rank or f"0.{next(head.later_numbers)}"), rank)
        world.pause(0, 1)
        worker.hang_up(head)
        if reason == "drained":
            world.wait_for(lambda: container.is_terminated)
