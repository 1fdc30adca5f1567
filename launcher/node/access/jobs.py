"""Keeps what each submitted job needs: its own folders, and variables that Ray is not shown."""

from __future__ import annotations

import itertools
import json
import shutil
import socket
import tempfile
import threading
import time
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, Callable, TypedDict

from ..host.context import NodeContext
from ..protocol.constants import JOBS_SUBFOLDER
from ..protocol.wire import Link


class Job(TypedDict):
    output: str
    workdir: str  # "" if it runs in a folder that the cluster has already
    package: str  # the name of the zip file with its working folder, which is a hash
    variables: dict[str, str]


class JobRegistry:
    """The head's list of jobs, by their tickets. The variables are only ever in memory."""

    def __init__(self, context: NodeContext, ray_logs: Path) -> None:
        self._context = context
        self._ray_logs = ray_logs
        self._packages = context.cluster.submitted / ".packages"
        self._jobs: dict[str, Job] = {}

    def find(self, ticket: str) -> Job:
        if ticket not in self._jobs:
            raise FileNotFoundError("it was not submitted to this cluster")
        return self._jobs[ticket]

    def register(self, link: Link, request: dict[str, Any]) -> None:
        """Serves `submit`, which may be repeating a request whose answer was lost."""
        package = self._packages / request["package"]
        is_wanted = bool(request["package"]) and not package.exists()
        link.send_message(is_wanted=is_wanted)
        try:
            if is_wanted:
                self._receive_package(link, package)
            if request["ticket"] not in self._jobs:
                self._jobs[request["ticket"]] = self._create(request)
        except OSError as error:
            link.send_message(failure=str(error))
        else:
            link.send_message(output=self._jobs[request["ticket"]]["output"])

    def serve_worker(self, link: Link, ticket: str) -> None:
        job = self.find(ticket)
        link.send_message(**job)
        if link.receive_message()["is_wanted"]:
            with (self._packages / job["package"]).open("rb") as package:
                link.send_file(package)

    def delete_packages(self) -> None:
        shutil.rmtree(self._packages, ignore_errors=True)

    def _receive_package(self, link: Link, package: Path) -> None:
        data = b"".join(link.receive_file())  # all is read first, so that a failure is heard
        self._packages.mkdir(parents=True, exist_ok=True)
        draft = package.with_suffix(f".{threading.get_ident()}")
        draft.write_bytes(data)
        draft.replace(package)

    def _create(self, request: dict[str, Any]) -> Job:
        output = _new_folder(self._context.output / JOBS_SUBFOLDER, request["id"])
        workdir = self._context.cluster.submitted / output.name / "workdir"
        if request["package"]:
            with (self._packages / request["package"]).open("rb") as package:
                _unpack(package, workdir)
        # Ray appends to this log through the link, so all of it is among the results at once.
        with suppress(FileExistsError):
            link = self._ray_logs / f"job-driver-{request['id']}.log"
            link.symlink_to(output.with_name(f"{request['id']}.log"))
        return {
            "output": str(output),
            "workdir": str(workdir) if request["package"] else "",
            "package": request["package"],
            "variables": {**request["variables"], "LAUNCHER_OUTPUT_DIR": str(output)},
        }


def fetch_job(head: Link, ticket: str, shares_files: bool) -> Job:
    """Returns a job on a worker. A pod makes its own copies of the job's folders."""
    with closing(head):
        head.send_message(do="find-job", ticket=ticket)
        job: Job = head.receive_message()
        is_wanted = bool(job["workdir"]) and not shares_files
        is_wanted = is_wanted and not Path(f"{job['workdir']}.taken").exists()
        head.send_message(is_wanted=is_wanted)
        if is_wanted:
            with tempfile.TemporaryFile() as package:
                package.writelines(head.receive_file())
                _unpack(package, Path(job["workdir"]))
    if not shares_files:
        Path(job["output"]).mkdir(parents=True, exist_ok=True)
    return job


def answer_process(process: socket.socket, find_job: Callable[[str], Job]) -> None:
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


def _unpack(package: IO[bytes], folder: Path) -> None:
    """Whatever changes after the file FOLDER.taken is a result."""
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(package) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16)
    taken = Path(f"{folder}.taken")
    taken.touch()
    if taken.stat().st_mtime.is_integer():  # Lustre's times are whole seconds
        time.sleep(1)
