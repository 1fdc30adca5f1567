"""Keeps what each submitted job needs: its own folders, and variables that Ray is not shown."""

from __future__ import annotations

import itertools
import json
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Callable, Collection, Mapping, TypedDict

from ..host.context import NodeContext
from ..host.periodic import every
from ..protocol.constants import JOB_LIST, JOBS_SUBFOLDER
from ..protocol.files import load, publish
from ..protocol.trees import Tree
from ..protocol.wire import Link
from ..updates.blob_store import BlobStore, Fetch
from ..updates.synced_folder import write_tree

_SAVE_SECONDS = 3
_OUTPUT_POLL_SECONDS = 0.02
_QUIET_SECONDS = 0.8  # the logs of a job on another node may not be seen here


class Job(TypedDict):
    id: str
    output: str
    workdir: str  # "" if it runs in a folder that the cluster has already
    tree: str  # of its working folder
    variables: dict[str, str]


class JobRegistry:
    """The head's list of jobs, by their tickets. The variables are only ever in memory."""

    def __init__(
        self,
        context: NodeContext,
        ray_logs: Path,
        blobs: BlobStore,
        jobs_api: Callable[[object], Any],
    ) -> None:
        """`jobs_api` gives Ray a job, or for None returns Ray's list of them."""
        self._context = context
        self._ray_logs = ray_logs
        self._blobs = blobs
        self._jobs_api = jobs_api
        self._jobs: dict[str, Job] = {}
        self._saving = threading.Lock()
        self._saved: dict[str, Any] | None = None  # None until a job has been submitted

    def find(self, ticket: str) -> Job:
        if ticket not in self._jobs:
            raise FileNotFoundError("it was not submitted to this cluster")
        return self._jobs[ticket]

    def register(self, link: Link, request: dict[str, Any], nearby: Mapping[str, str]) -> None:
        """Serves `submit`, which may be repeating a request whose answer was lost."""

        def fetch(names: Collection[str]) -> None:
            self._blobs.fetch(link, names, nearby)

        try:
            if request["ticket"] not in self._jobs:
                tree = self._blobs.fetch_for_good(request["tree"], fetch) if request["tree"] else {}
                self._jobs[request["ticket"]] = self._create(request, tree)
                self._begin_saving()
        except OSError as error:
            link.send_message(failure=str(error))
        else:
            link.send_message(refusal=self._submit(request["body"]))

    def await_output(self, link: Link, request: dict[str, Any]) -> None:
        """Answers once the job has written something or has ended, or else after a while.

        `sizes` are those of the last answer. Asking Ray again and again would slow the job's start.
        """
        logs = [f"job-driver-{request['id']}.log", f"jobs/supervisor-{request['id']}.log"]
        deadline = time.monotonic() + _QUIET_SECONDS
        while True:
            sizes = [_size_of(self._ray_logs / name) for name in logs]
            if sizes != request["sizes"] or time.monotonic() > deadline:
                break
            time.sleep(_OUTPUT_POLL_SECONDS)
        link.send_message(sizes=sizes)

    def save_list(self) -> None:
        """Keeps what Ray says of the jobs among the results, for when it can no longer be asked."""
        with self._saving, suppress(OSError, ValueError):
            if self._saved is None:
                return
            found = {job["submission_id"]: _facts_of(job) for job in self._jobs_api(None)}
            found.pop(None, None)
            if any(self._saved.get(name) != facts for name, facts in found.items()):
                publish(self._list_file, {**self._saved, **found})
                self._saved.update(found)

    def _submit(self, body: dict[str, Any]) -> str:
        """Returns Ray's refusal, or "" if it has taken the job."""
        from urllib.error import HTTPError

        try:
            self._jobs_api(body)
        except HTTPError as error:
            with error:
                return error.read().decode(errors="replace") or str(error)
        except (OSError, ValueError) as error:
            return f"its dashboard does not answer: {error}"
        return ""

    @property
    def _list_file(self) -> Path:
        return self._context.output / JOBS_SUBFOLDER / JOB_LIST

    def _begin_saving(self) -> None:
        with self._saving:
            if self._saved is None:
                self._saved = load(self._list_file) or {}
                every(_SAVE_SECONDS, self.save_list)

    def _create(self, request: dict[str, Any], tree: Tree) -> Job:
        name = request["body"]["submission_id"]
        output = _new_folder(self._context.output / JOBS_SUBFOLDER, name)
        workdir = self._context.cluster.submitted / output.name / "workdir"
        if request["tree"]:
            _unpack(self._blobs, tree, workdir)
        job: Job = {
            "id": name,
            "output": str(output),
            "workdir": str(workdir) if request["tree"] else "",
            "tree": request["tree"],
            "variables": {**request["variables"], "LAUNCHER_OUTPUT_DIR": str(output)},
        }
        link_log(job, self._ray_logs)
        return job


def fetch_job(head: Link, ticket: str, context: NodeContext, blobs: BlobStore, fetch: Fetch) -> Job:
    """Returns a job on a worker. A pod makes its own copies of the job's folders."""
    with closing(head):
        head.send_message(do="find-job", ticket=ticket)
        job: Job = head.receive_message()
    if not context.shares_files:
        Path(job["output"]).mkdir(parents=True, exist_ok=True)
        if job["workdir"] and not Path(f"{job['workdir']}.taken").exists():
            _unpack(blobs, blobs.fetch_for_good(job["tree"], fetch), Path(job["workdir"]))
    return job


def link_log(job: Job, ray_logs: Path) -> None:
    """Ray appends to the job's log through this link, so all of it is among the results at once."""
    with suppress(FileExistsError):
        link = ray_logs / f"job-driver-{job['id']}.log"
        link.symlink_to(Path(job["output"]).with_name(f"{job['id']}.log"))


def answer_process(process: socket.socket, find_job: Callable[[str], object]) -> None:
    """Tells a process of this node about its job; see hooks/job.py."""
    with suppress(OSError), process, process.makefile() as lines:
        try:
            answer: object = find_job(lines.readline().strip())
        except OSError as error:
            answer = {"failure": str(error)}
        process.sendall(json.dumps(answer).encode())


def _new_folder(parent: Path, name: str) -> Path:
    """A job's id can be used again after a restart, and that job must not get the first's files."""
    parent.mkdir(exist_ok=True)
    folder = parent / name
    numbers = itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = parent / f"{name}.{next(numbers)}"


def _size_of(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_size
    return 0


def _facts_of(job: Mapping[str, Any]) -> dict[str, Any]:
    names = ("submission_id", "status", "entrypoint", "start_time", "driver_exit_code", "message")
    return {name: job.get(name) for name in names}


def _unpack(blobs: BlobStore, tree: Tree, folder: Path) -> None:
    """Whatever changes after the file FOLDER.taken is a result."""
    write_tree(blobs, tree, folder)
    taken = Path(f"{folder}.taken")
    taken.touch()
    if taken.stat().st_mtime.is_integer():  # Lustre's times are whole seconds
        time.sleep(1)
