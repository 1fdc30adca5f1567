"""The jobs that `scale` has added to a cluster, as records of their own."""

from __future__ import annotations

from msgspec.structs import replace

from launcher.config import plan
from launcher.node.attempt import Attempt, Outcome
from launcher.state.folder_store import FolderStore


class WorkerJob(FolderStore):
    """added/N in a cluster's folder: the job of one `scale`, which is submitted like any other."""

    def __init__(self, cluster: FolderStore, index: int, about: dict[str, int]) -> None:
        super().__init__(cluster.folder, cluster.host, cluster.plan)
        self._seen = cluster._seen
        self.index, self.about, self.first_slot = index, about, about["first"]
        self.attempt = Attempt(own := cluster.folder / "added" / str(index))
        self.script, self.submission = own / "job.sh", own / "submit"
        self.variables, self._allocation = own / "submit.variables", own / "allocation.json"

    @property
    def job_plan(self) -> plan.Plan:
        about = self.about
        asked = replace(self.plan.resources, nodes=about["nodes"], time=about["time"] or None)
        return replace(self.plan, job_name=f"{self.plan.job_name}.a{self.index}", resources=asked)

    @property
    def ids(self) -> list[str]:
        return [f"{self.index}.{rank}" for rank in range(self.about["nodes"])]

    def discard(self) -> None:
        """Its number stays taken, so that later ones are found."""
        self.claim(Outcome("stopped", 0))
        self.host.write(self.attempt.finished, b"")


def worker_jobs_of(record: FolderStore) -> list[WorkerJob]:
    """Those of all attempts. They are opened by number, since a listing may be stale."""
    found: list[WorkerJob] = []
    while not record.plan.kube and (about := record.added_job(len(found) + 1)):
        found.append(WorkerJob(record, len(found) + 1, about))
    return found
