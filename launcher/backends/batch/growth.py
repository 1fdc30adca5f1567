"""What has become of the nodes that `scale` asked for, as the cluster's files tell it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from launcher.backends import get_backend
from launcher.backends.batch.worker_job import WorkerJob, worker_jobs_of
from launcher.errors import FAILURE_CODE, SchedulerError
from launcher.node.attempt import Attempt, Outcome
from launcher.state.folder_store import FolderStore

Members = dict[str, Any]


def news(record: FolderStore, members: Members, over: bool) -> tuple[int, list[str]]:
    """How many are still to come, and a line for each node that has left or failed to come."""
    events = [f"{node['name']} {node['why']}" for node in members.get("left", ())]
    pending = 0
    for addition, absent in awaited(record, members):
        due, failures = _fates(addition, absent)
        pending, events = pending + len(due), events + failures
    return 0 if over else pending, events


def awaited(record: FolderStore, members: Members) -> list[tuple[WorkerJob, list[str]]]:
    """This attempt's additions, each with the ids that the head has never heard of."""
    heard = {node.get("id") for key in ("nodes", "left") for node in members.get(key, ())}
    heard.update(members.get("unwanted", ()))
    own = (each for each in worker_jobs_of(record) if each.about["attempt"] == record.number)
    return [(each, ids) for each in own if (ids := [id for id in each.ids if id not in heard])]


def coming(record: FolderStore, members: Members) -> list[tuple[WorkerJob, list[str]]]:
    """As `awaited`, less those that have failed."""
    found = ((each, _fates(each, absent)[0]) for each, absent in awaited(record, members))
    return [(each, ids) for each, ids in found if ids]


def ask_after(record: FolderStore, members: Members) -> str:
    """Why the scheduler keeps added nodes waiting. A job that is gone is noted as such."""
    backend, reason = get_backend(record.plan.backend), ""
    for addition, _ in coming(record, members):
        with suppress(SchedulerError, OSError):
            job = backend.ask(addition)
            reason = reason or (job.reason if job.state == "queued" else "")
            if job.unschedulable or (job.state == "ended" and addition.allocation()):
                said = job.end_reason or job.reason or "it has ended"
                addition.claim(Outcome("failed", FAILURE_CODE, message=f"their job: {said}"))
                backend.cancel(addition)
    return reason


def _fates(addition: WorkerJob, absent: list[str]) -> tuple[list[str], list[str]]:
    signs, due, failures = addition.read_state(), [], []
    if not signs.started:
        if signs.outcome and signs.outcome.kind != "stopped":
            failures.append(f"the added nodes will not come: {signs.outcome.message}")
        return [] if signs.outcome else absent, failures
    folders = [Attempt(addition.node_folder(id)) for id in absent]
    files = [file for each in folders for file in (each.outcome_file, each.folder / "name")]
    texts = addition.host.read(*files)
    for id, folder, text, name in zip(absent, folders, texts[::2], texts[1::2], strict=True):
        outcome = folder.parse_outcome(text) if text else signs.outcome
        if not outcome:
            due.append(id)
        elif not signs.outcome or signs.outcome.kind != "stopped":
            node = (name or b"").decode().strip() or "an added node"
            failures.append(f"{node} did not join: " + "\n  ".join(outcome.message.splitlines()))
    return due, failures
