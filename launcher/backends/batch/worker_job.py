"""A cluster's jobs besides its head's, and what has become of their nodes."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from launcher.backends.base import ScalingProgress
from launcher.config.plan import Plan, Resources
from launcher.node.protocol.attempt import Attempt, Outcome
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.state.folder_store import FolderStore
from launcher.state.model import AttemptState, Members
from launcher.state.store import parse_json
from launcher.util.files import encode_json


class WorkerRequest(msgspec.Struct, frozen=True):
    """What `up`, `scale` or the autoscaler asked one job for. It is stored as addition.json."""

    attempt: int  # the attempt whose head its nodes join
    nodes: int
    first_slot: int = msgspec.field(name="first")
    time: int  # in seconds; 0 if there is no limit
    group: str = UNNAMED_GROUP
    required: bool = False  # whether the cluster waits for its nodes, and fails without them


class WorkerJob(FolderStore):
    """The folder added/N in a cluster's folder. Its job is submitted like any other."""

    def __init__(self, cluster: FolderStore, number: int, request: WorkerRequest) -> None:
        super().__init__(cluster.folder, cluster.host, cluster.plan)
        self._cache = cluster._cache
        self.ended_worker_jobs = cluster.ended_worker_jobs
        self.number = number
        self.group = request.group
        self.request = request
        self.first_slot = request.first_slot
        self.attempt = cluster.attempt.added(number)
        folder = self.attempt.folder
        self.script = folder / "job.sh"
        self.submission = self.attempt.submission
        self.variables = folder / "submit.variables"
        self._allocation_file = folder / "allocation.json"

    @property
    def job_plan(self) -> Plan:
        plan = self.plan
        asked = plan.resources.of_group(self.group)
        resources = replace(asked, nodes=self.request.nodes, time=self.request.time or None)
        return replace(plan, job_name=f"{plan.job_name}.a{self.number}", resources=resources)

    @property
    def ids(self) -> list[str]:
        """The `Node.id` of each of its nodes."""
        return [f"{self.number}.{rank}" for rank in range(self.request.nodes)]

    def files(self, script: str) -> dict[str, bytes]:
        """What its folder holds before it is submitted. The job's scripts read no JSON."""
        files = {
            self.attempt.addition.name: encode_json(self.request),
            self.script.name: os.fsencode(script),
            "joins": f"{self.request.attempt}\n".encode(),
            "size.env": size_settings(self.job_plan.resources).encode(),
        }
        return files | {"required": b""} if self.request.required else files

    def first_node_folders(self) -> list[Path]:
        return [self.attempt.node(rank) for rank in range(self.request.nodes)]

    def read_state(self) -> AttemptState:
        state = self.ended_worker_jobs.get(self.number) or super().read_state()
        if state.finished or (state.outcome and not state.started):
            self.ended_worker_jobs[self.number] = state
        return state

    def discard(self) -> None:
        # The folder stays, since later jobs are found by counting up.
        self.set_outcome_if_unset(Outcome("stopped", 0))
        self.write_file(self.attempt.finished, b"")

    def missing_ids(self, members: Members) -> list[str]:
        """Its nodes that the head has never heard of."""
        known = {node.id for node in members.nodes}
        known.update(departure.id for departure in members.left)
        known.update(members.unwanted or ())
        return [node_id for node_id in self.ids if node_id not in known]

    def classify_missing(self, members: Members) -> tuple[list[str], list[str]]:
        """The ids of its nodes that may still come, and a message for those that will not."""
        missing = self.missing_ids(members)
        if not missing:
            return [], []
        state = self.read_state()
        was_withdrawn = state.outcome is not None and state.outcome.kind == "stopped"
        if not state.started:
            if not state.outcome:
                return missing, []
            message = f"the added nodes will not come: {state.outcome.message}"
            return [], [] if was_withdrawn else [message]

        folders = [Attempt(self.node_folder(node_id)) for node_id in missing]
        files = [file for each in folders for file in (each.outcome_file, each.folder / "name")]
        contents = dict(zip(files, self.read_cached(*files), strict=True))
        coming = []
        failures = []
        for node_id, folder in zip(missing, folders, strict=True):
            own_outcome = contents[folder.outcome_file]
            outcome = folder.parse_outcome(own_outcome) if own_outcome else state.outcome
            if not outcome:
                coming.append(node_id)
            elif not was_withdrawn:
                name = (contents[folder.folder / "name"] or b"").decode().strip()
                why = "\n  ".join(outcome.message.splitlines())
                failures.append(f"{name or 'an added node'} did not join: {why}")
        return coming, failures


def worker_jobs_of(store: FolderStore) -> list[WorkerJob]:
    """Those of all attempts. They are opened by number, since a folder's listing may be stale."""
    found: list[WorkerJob] = []
    while True:
        number = len(found) + 1
        file = store.attempt.added(number).addition
        request = parse_json(store.read_cached(file)[0], WorkerRequest)
        if not request:
            return found
        found.append(WorkerJob(store, number, request))


def pending_jobs(store: FolderStore, members: Members) -> list[tuple[WorkerJob, list[str]]]:
    """This attempt's jobs that have nodes still to come, each with the ids of those."""
    found = ((job, job.classify_missing(members)[0]) for job in _of_this_attempt(store))
    return [(job, ids) for job, ids in found if ids]


def scaling_progress(store: FolderStore, members: Members) -> ScalingProgress:
    pending = 0
    failures: list[str] = []
    for job in _of_this_attempt(store):
        coming, messages = job.classify_missing(members)
        pending += len(coming)
        failures += messages
    return ScalingProgress(pending, tuple(failures))


def _of_this_attempt(store: FolderStore) -> list[WorkerJob]:
    return [job for job in worker_jobs_of(store) if job.request.attempt == store.attempt_number]


def required_jobs(store: FolderStore) -> list[WorkerJob]:
    """The jobs that this attempt's groups begin with. They follow from the plan alone."""
    jobs = []
    for number, group in store.group_jobs:
        seconds = store.plan.resources.time or 0
        nodes = len(group.ranks)
        request = WorkerRequest(
            store.attempt_number, nodes, group.first_slot, seconds, group.name, required=True
        )
        jobs.append(WorkerJob(store, number, request))
    return jobs


def size_settings(asked: Resources) -> str:
    """Returns the shell variables that tell a job's nodes how large they are."""
    return f"gpus={asked.gpus}\nmemory_kb={asked.memory // 1024}\n"
