"""The public API. The command line is a thin layer over it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from launcher.api import notebook
from launcher.api.lease import Lease
from launcher.backends.batch.worker_job import worker_jobs_of
from launcher.config.options import Options
from launcher.errors import AccessError, ClusterError, ConfigError, suggest
from launcher.hosts import HERE
from launcher.lifecycle import cluster_index
from launcher.lifecycle.reconcile import describe, reconcile
from launcher.lifecycle.stop import stop
from launcher.lifecycle.watch import LogFollower, ProgressReporter, watch
from launcher.node.attempt import Attempt
from launcher.state import head_client
from launcher.state.folder_store import FolderStore
from launcher.state.model import Node, Status
from launcher.util.progress import log
from launcher.util.units import parse_time

if TYPE_CHECKING:
    from ray._private.worker import BaseContext
    from ray.job_submission import JobSubmissionClient

    from launcher.jobs.client import Jobs
    from launcher.jobs.dashboard_proxy import Tunnel
    from launcher.staging.workspaces import Workspace


class Cluster:
    """A handle on a cluster, running or ended. Leaving a `with` block stops it."""

    def __init__(self, record: FolderStore, final: Status | None = None) -> None:
        self._record, self._final = record, final
        self._ownership: Lease | None = None
        self._jobs_tunnel: Tunnel | None = None

    @property
    def name(self) -> str:
        return self._record.plan.name

    @property
    def output_dir(self) -> Path:
        """The lasting folder that the command and its tasks know as LAUNCHER_OUTPUT_DIR."""
        return self._record.attempt.output

    def status(self) -> Status:
        return self._final or self._noting(reconcile(self._record))

    def workspace(self) -> Workspace | None:
        """The workspace that holds its folder, with the expiry as it stands now."""
        from launcher.staging import workspaces

        record = self._record
        rules = record.plan.workspace
        return workspaces.describe(record.host, rules, record.folder.parents[3]) if rules else None

    def nodes(self) -> tuple[Node, ...]:
        """The head, and then the workers that have joined."""
        return self.status().nodes

    def connect(self, **init_options: Any) -> BaseContext:
        """Calls `ray.init(**init_options)` on the cluster once it is ready, and returns the result.

        On one of its nodes this process becomes a native driver; elsewhere, a Ray Client. Raises
        VersionError, before any wait, if its Ray or Python is not the cluster's.
        """
        from launcher.api import ray_driver

        ray_driver.require_match(self.name, self._record.plan.ray, self._record.plan.python)
        self._require_running()
        ready = self._record.read_state().ready or {}
        ray_driver.require_match(self.name, ready.get("ray", ""), ready.get("python", ""))
        return ray_driver.connect(self._record, self.nodes(), init_options)

    def jobs(self) -> JobSubmissionClient:
        """Ray's own JobSubmissionClient for this cluster, authenticated. It needs Ray here."""
        from launcher.api import ray_driver

        self._require_running()
        self._jobs_tunnel = self._jobs_tunnel or self.dashboard()
        return ray_driver.job_client(self._jobs_tunnel)

    def scale(self, nodes: int, *, wait: bool = True, drain_timeout: str | None = None) -> Status:
        """Grows or shrinks to `nodes`, counting the head, and waits for that unless told not to.

        A node that is to go takes no new work, and leaves once it holds no task, actor or object,
        or after `drain_timeout`. Nodes that fail to come raise ClusterError; the cluster goes on.
        """
        from launcher.lifecycle.scale import scale

        if not isinstance(nodes, int):
            raise ConfigError(f"nodes must be a whole number, not {nodes!r}")
        Options(nodes=nodes)
        seconds = None if drain_timeout is None else parse_time(str(drain_timeout))
        self._require_running()
        with self._following():
            scale(self._record, nodes, wait, seconds)
        return self.status()

    def detach(self) -> None:
        """Lets a cluster that this process started outlive it."""
        if self._ownership:
            self._ownership.release()

    def wait_until_ready(self) -> Status:
        """Returns once every node has joined. Raises ClusterError if they never do."""
        reporter = ProgressReporter()
        with self._following():
            for status in self._watch():
                reporter.report(status)
                if status.nodes and status.state != "queued":
                    return status
        raise status.error() or ClusterError(f"{self.name} was stopped before it was ready")

    def wait(self, stdout: BinaryIO | None = None, stderr: BinaryIO | None = None) -> int:
        """Waits for the end, copying the command's output to the streams given.

        Returns the command's exit code. Raises ClusterError if something else ended it.
        """

        def sinks(attempt: Attempt) -> dict[Path, BinaryIO]:
            pairs = ((attempt.stdout, stdout), (attempt.stderr, stderr))
            return {path: sink for path, sink in pairs if sink}

        host, tails, reporter = (
            self._record.host,
            LogFollower(self._record, sinks),
            ProgressReporter(),
        )
        with self._following():
            for status in self._watch():
                reporter.report(status)
                tails.pass_on()
        if status.nodes and self._record.plan.timeline:
            if self._record.plan.kube:
                log.info("`launcher pull %s` fetches Ray's timeline", self.name)
            elif timeline := host.glob(self.output_dir, "timeline.json"):
                log.info("Saved Ray's timeline to %s", *timeline)
            else:
                log.warning("Ray's timeline could not be saved")
        if error := status.error():
            raise error
        assert status.ending
        if status.ending.note:
            log.warning("%s", status.ending.note)
        return status.ending.exit_code

    def logs(
        self,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        *,
        node: str | None = None,
        job: bool = False,
        follow: bool = False,
    ) -> None:
        """Copies out the command's output, or else one node's log, or the job script's."""
        record, out = self._record, stdout or sys.stdout.buffer
        record.advance_to_latest_attempt()
        named = self._node_folder(node) if node is not None else None

        def sinks(attempt: Attempt) -> dict[Path, BinaryIO]:
            if named:
                return {named / "log": out} if attempt.folder == record.attempt.folder else {}
            if job and not record.plan.kube:  # there the head's own log is all there is
                return {attempt.job_log: out}
            if job or not record.plan.command:
                return {attempt.node(0) / "log": out}
            return {attempt.stdout: out, attempt.stderr: stderr or sys.stderr.buffer}

        tails = LogFollower(record, sinks)
        with self._following() if follow else nullcontext():
            for _ in self._watch() if follow else [None]:
                tails.pass_on()

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: int | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
    ) -> int:
        """Runs `command` on the head once the cluster is ready. `stdin` is a file descriptor."""
        if isinstance(command, str) or not command or any("\0" in word for word in command):
            raise ConfigError("the command must be a list of words")
        self._require_running()
        streams = (stdout or sys.stdout.buffer, stderr or sys.stderr.buffer)
        return head_client.execute(self._record, command, stdin, *streams)

    def dashboard(self, port: int = 0) -> Tunnel:
        """Opens a tunnel from this machine's loopback address to the head's dashboard."""
        from launcher.api.dashboard import of_cluster

        self._require_running()
        return of_cluster(self._record, port)

    def open_jobs(self) -> Jobs:
        """Ray's Jobs API on this cluster, from wherever this is called. It needs no Ray here."""
        from launcher.api.dashboard import jobs_of

        self._require_running()
        return jobs_of(self._record, self._require_alive)

    def pull(
        self,
        paths: Sequence[str | Path] = (),
        output: str | Path | None = None,
        *,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies results to this machine, and returns the files that it wrote.

        A file that is here with other contents is a ClusterError, unless `overwrite`.
        """
        from launcher.lifecycle.pull import pull

        if isinstance(paths, str | Path):
            paths = [paths]
        return pull(self._record, [str(path) for path in paths], output, overwrite)

    def down(self, *, force: bool = False) -> Status:
        """Stops the cluster and waits until its nodes are released. Results and logs stay."""
        self._let_go()
        try:
            ended = self._final or self._noting(stop(self._record, force))
            self._record.dispose()
        except AccessError as error:
            if (file := cluster_index.file_of(self._record)).exists():
                error.detail += (
                    f"\nif the site is gone for good, deleting {file} forgets the cluster"
                )
            raise
        cluster_index.note_end(self._record, ended)
        return ended

    def _require_running(self) -> None:
        if not self._record.advance_to_latest_attempt().ready:
            self.wait_until_ready()
        if self._record.read_state().outcome or self._final:
            self._require_alive()

    def _require_alive(self) -> None:
        if self._record.read_state().outcome or self.status().ending:
            raise ClusterError(f"{self.name} has ended", hint=f"launcher status {self.name}")

    def _watch(self) -> Iterator[Status]:
        return map(self._noting, watch(self._record))

    def _noting(self, status: Status) -> Status:
        # A folder that is missing may be on storage that comes back.
        elsewhere = self._record.host is not HERE
        if status.ending and elsewhere and status != self._final and self._record.exists():
            self._final = status
            cluster_index.note_end(self._record, status)
        return status

    @contextmanager
    def _following(self) -> Iterator[None]:
        """A closed lid is waited out. A login that needs a person who is not there cannot be."""
        try:
            with self._record.host.patiently():
                yield
        except AccessError as error:
            raise left_running(error, self.name) from None

    def _let_go(self) -> None:
        if ray_driver := sys.modules.get("launcher.api.ray_driver"):
            ray_driver.disconnect(self._record)
        if self._jobs_tunnel:
            self._jobs_tunnel.close()
        if self._ownership:
            self._ownership.end()

    def _node_folder(self, node: str) -> Path:
        record = self._record
        ids = {name: str(rank) for rank, name in enumerate(record.node_names())}
        for addition in worker_jobs_of(record):
            ids |= dict(zip(addition.node_names(), addition.ids, strict=True))
        members = record.read_state().members or {"left": [], "nodes": []}
        ids |= {each["name"]: each["id"] for each in (*members["left"], *members["nodes"][::-1])}
        if node not in ids:
            raise ClusterError(f"{self.name} has no node {node!r}", hint=suggest(node, ids))
        return record.node_folder(ids[node])

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def __repr__(self) -> str:
        return f"<Cluster {self.name} on {self._record.plan.site}>"

    def _repr_html_(self) -> str:
        return notebook.table(status_if_reachable(self))


def status_if_reachable(cluster: Cluster) -> Status:
    """For lists, which one site that does not answer must not spoil."""
    try:
        return cluster.status()
    except AccessError as error:
        return describe(cluster._record, None, reason=error.message)


def left_running(error: AccessError, name: str) -> AccessError:
    detail = f"{error.detail}\nthe job goes on: `launcher wait {name}` picks it up again"
    return type(error)(error.message, detail=detail, hint=error.hint)
