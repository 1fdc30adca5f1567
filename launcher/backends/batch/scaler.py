"""Further nodes as further jobs, or on this machine as further processes."""

from __future__ import annotations

import os
import time

from launcher.backends import get_backend
from launcher.backends.batch import growth
from launcher.backends.batch.growth import Members
from launcher.backends.batch.worker_job import WorkerJob, worker_jobs_of
from launcher.config.options import Options
from launcher.config.request import Request
from launcher.errors import ClusterError, RequestError
from launcher.hosts import transfer
from launcher.node.attempt import Outcome
from launcher.sites import Site
from launcher.state.folder_store import FolderStore
from launcher.util.files import encode_json
from launcher.util.progress import log
from launcher.util.units import MIB


class Jobs:
    def __init__(self, record: FolderStore) -> None:
        self._record, self._backend = record, get_backend(record.plan.backend)
        self._warned: set[str] = set()

    def pending(self, members: Members) -> int:
        return sum(len(ids) for _, ids in growth.coming(self._record, members))

    def add(self, count: int, members: Members) -> None:
        record, plan = self._record, self._record.plan
        if plan.resources.within:
            raise RequestError(
                f"{plan.name} is a part of job {plan.resources.within}, and cannot outgrow that",
                hint="start the cluster outside the allocation",
            )
        site, others = record.profile(), worker_jobs_of(record)
        assert site
        first = self._first_free_slot(members, others)
        self._require_fit(site, count if plan.queued else first + count)
        deadline = (record.read_state().ready or {}).get("deadline")
        seconds = max(60, int(deadline - time.time())) if deadline and plan.queued else 0
        about = {"attempt": record.number, "nodes": count, "first": first, "time": seconds}
        addition = WorkerJob(record, len(others) + 1, about)
        addition.avoid = tuple({node["name"].partition("+")[0]: 0 for node in members["nodes"]})
        script = self._backend.render(addition.job_plan, site, addition)
        files = {"addition.json": encode_json(about), "job.sh": os.fsencode(script)}
        if not transfer.install(record.host, addition.attempt.folder, files):
            raise ClusterError(f"another `scale` is changing {plan.name}", hint="call it again")
        try:
            allocation = self._backend.submit(addition)
        except RequestError:
            addition.discard()
            raise
        addition.save_allocation(allocation)
        if plan.queued:
            log.info("Submitted job %s", allocation.job)
        if record.read_state().outcome:  # the head may have looked for such jobs a moment ago
            self._backend.cancel(addition)

    def withdraw(self, count: int, members: Members) -> list[str]:
        unwanted: list[str] = []
        for addition, ids in reversed(growth.coming(self._record, members)):
            going = ids[len(ids) - min(count, len(ids)) :]
            count -= len(going)
            if going and not addition.read_state().started:
                # A job cannot be made smaller while it waits.
                addition.claim(Outcome("stopped", 0))
                self._backend.cancel(addition)
                addition.discard()
                if rest := len(ids) - len(going):
                    self.add(rest, members)
            else:
                unwanted += going
        return unwanted

    def pending_reason(self, members: Members) -> str:
        return growth.ask_after(self._record, members)

    def has_released(self, ids: list[str], members: Members) -> bool:
        record, live = self._record, {node["id"] for node in members["nodes"]}
        whole = [each for each in worker_jobs_of(record) if not live & set(each.ids)]
        ending = [each for each in whole if set(each.ids) & set(ids)]
        if not all(each.read_state().finished for each in ending):
            return False
        # A job's first host runs its script, and so stays while the job has other nodes.
        single = [id for id in ids if not any(id in each.ids for each in ending)]
        single = [id for id in single if not id.endswith(".0")]
        answers = record.host.read(*(record.node_folder(id) / "released" for id in single))
        for answer in filter(
            None, (text.decode(errors="replace").strip() for text in answers if text)
        ):
            if answer not in self._warned:
                self._warned.add(answer)
                log.warning("the scheduler keeps a drained node until its job ends: %s", answer)
        return None not in answers

    def _first_free_slot(self, members: Members, others: list[WorkerJob]) -> int:
        """On this machine a node's slot gives it its name and its GPUs."""
        ids = [node["id"] for node in members["nodes"]]
        ids += [id for _, coming in growth.coming(self._record, members) for id in coming]
        parts = (id.rpartition(".") for id in ids)
        return 1 + max(
            int(rank) + (others[int(n) - 1].first_slot if n else 0) for n, _, rank in parts
        )

    def _require_fit(self, site: Site, nodes: int) -> None:
        each = self._record.plan.resources
        options = Options(
            nodes=nodes,
            cpus=each.cpus,
            gpus=each.gpus,
            # The first nodes of this machine have most of its memory, and nothing enforces shares.
            memory=f"{each.memory // MIB}M" if self._record.plan.queued else None,
            partition=each.partition or None,
        )
        try:
            self._backend.size(Request(site, options, frozenset()), False)
        except RequestError as error:
            raise RequestError(error.message, detail=error.detail, hint="fewer --nodes") from None
