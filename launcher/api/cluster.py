"""`Cluster`: the handle on one cluster."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from msgspec.structs import replace

from launcher.api import notebook
from launcher.api.forward import Forward
from launcher.api.inside import Inside
from launcher.api.lease import Lease
from launcher.config.options import Options
from launcher.errors import AccessError, ClusterError, ConfigError, suggest
from launcher.lifecycle import cluster_index
from launcher.lifecycle.record import Record, record_of
from launcher.lifecycle.reporter import ProgressReporter
from launcher.node.protocol.constants import UNNAMED_GROUP
from launcher.node.protocol.folders import NodeFolder
from launcher.sites.model import in_seconds
from launcher.staging import workspaces
from launcher.staging.workspaces import Workspace
from launcher.state.logs import CommandTail, LogFollower, LogTail, Tail
from launcher.state.model import Node, Ready, Status
from launcher.state.store import ClusterStore
from launcher.state.worker_logs import worker_tail
from launcher.util.progress import log
from launcher.util.text import shortened

if TYPE_CHECKING:
    from ray._private.worker import BaseContext
    from ray.job_submission import JobSubmissionClient

    from launcher.jobs.client import Jobs
    from launcher.jobs.dashboard_proxy import Tunnel
    from launcher.sync.comparison import Deployed
    from launcher.sync.syncer import Purpose, Syncer
    from launcher.usage.report import Usage


class Cluster:
    """A handle on a cluster, whether it is running or has ended.

    Get one from `up`, `get` or `ls`. Leaving a `with` block stops the cluster.
    """

    def __init__(
        self,
        record: ClusterStore,
        final: Status | None = None,
        *,
        run: int = 0,
        is_latest: bool = True,
        doubt: AccessError | None = None,
    ) -> None:
        self._store = record
        self._doubt = doubt  # why its site could not say whether the name has been used again
        self._run = run
        self._is_latest = is_latest
        self._final = final
        self._confirmed_owner = ""
        self._lease: Lease | None = None
        self._jobs_tunnel: Tunnel | None = None
        self._inside = Inside(record, self._require_alive)

    @property
    def name(self) -> str:
        """The cluster's name."""
        return self._store.plan.name

    @property
    def run(self) -> int:
        """Which use of its name this is, from 1. `get` finds it again as `NAME/N`."""
        return self._run or self._store.run_number

    @property
    def reference(self) -> str:
        """What to call it in a command: its name, or `NAME/N` if that had been used again."""
        return self.name if self._is_latest else f"{self.name}/{self.run}"

    @property
    def output_dir(self) -> Path:
        """The folder for results at the site. The command knows it as `LAUNCHER_OUTPUT_DIR`."""
        return self._store.output

    @property
    def other_owner(self) -> str:
        """The user who started it, if that is somebody else, as it can be on Kubernetes."""
        return self._store.other_owner

    def confirm_owner(self, owner: str) -> None:
        """Allows `down` and `scale` on another user's cluster, which they otherwise refuse.

        Args:
            owner: The name of that user, as in `other_owner`.
        """
        self._confirmed_owner = owner

    def status(self, *, or_unknown: bool = False) -> Status:
        """Asks the site for the cluster's present status.

        Args:
            or_unknown: Whether to return the state `unknown` if its site or files cannot be read.

        Raises:
            AccessError: The site cannot be reached, and `or_unknown` is not set.
        """
        from launcher.lifecycle.status import status_of

        if or_unknown:
            return status_all([self])[0]
        return self._labelled(self._final or self._note_if_ended(status_of(self._store)))

    def workspace(self) -> Workspace | None:
        """The workspace that holds the cluster's folder, or None if it is not in one."""
        rules = self._store.plan.workspace
        root = self._store.site_root
        if not rules or not root:
            return None
        return workspaces.describe(root.host, rules, root.path.parent)

    def nodes(self) -> tuple[Node, ...]:
        """The head, and then the workers that have joined."""
        return self.status().nodes

    def connect(self, *, sync: bool = True, **init_options: Any) -> BaseContext:
        """Waits until the cluster is ready, and connects this process to it with `ray.init`.

        On one of the cluster's nodes, this process becomes a native driver. Anywhere else it uses
        Ray Client.

        Args:
            sync: Whether to bring the cluster up to date with the current folder first.
            **init_options: Passed to `ray.init`. The address is found for you.

        Returns:
            What `ray.init` returns.

        Raises:
            VersionError: This process has another Ray or Python than the cluster. If the
                versions are known in advance, this is raised before any wait.
            ClusterError: The cluster could not be brought up to date, or the current folder is
                another project's.
        """
        from launcher.api import ray_driver

        plan = self._store.plan
        if not (plan.takes_updates and self._store.latest()[1].ready):  # an update may change them
            ray_driver.require_match(self.name, plan.ray, plan.python)
        self._prepare("run", sync)
        store, ready = self._require_running()
        ray_driver.require_match(self.name, ready.ray, ready.python)
        return ray_driver.connect(store, ready.address, self.nodes(), init_options)

    def jobs(self) -> JobSubmissionClient:
        """Ray's own `JobSubmissionClient` for this cluster, with its token.

        Raises:
            VersionError: Ray is not installed here. `open_jobs` does not need it.
        """
        from launcher.api import ray_driver

        self._require_running()
        self._jobs_tunnel = self._jobs_tunnel or self.dashboard()
        return ray_driver.job_client(self._jobs_tunnel)

    def scale(
        self,
        nodes: int,
        *,
        wait: bool = True,
        drain_timeout: str | None = None,
        workers: str | None = None,
    ) -> Status:
        """Adds nodes to the cluster, or drains some and gives them back.

        A draining node takes no new work, and leaves once it holds no task, actor or object.

        Args:
            nodes: The number of nodes to have, counting the head but no named group.
            wait: Whether to wait until the nodes have joined or left.
            drain_timeout: A time such as `10m`, after which a draining node leaves regardless.
            workers: The named group to change. `nodes` then counts its nodes alone, and may be 0.

        Returns:
            The status afterwards.

        Raises:
            ClusterError: Nodes failed to join. The cluster goes on without them.
        """
        from launcher.lifecycle.scale import scale

        if not isinstance(nodes, int):
            raise ConfigError(f"nodes must be a whole number, not {nodes!r}")
        groups = self._store.plan.resources.groups
        if workers is not None and workers not in groups:
            hint = suggest(workers, groups) if groups else "leave out --workers"
            raise ConfigError(f"{self.name} has no group named {workers!r:.40}", hint=hint)
        if nodes or not workers:
            Options(nodes=nodes)  # it checks the range
        drain_seconds = None if drain_timeout is None else in_seconds(drain_timeout)
        self._require_consent()
        self._require_running()
        with self._following():
            scale(self._store, workers or UNNAMED_GROUP, nodes, wait, drain_seconds)
        return self.status()

    def detach(self) -> None:
        """Lets a cluster that this process started go on after the process has exited."""
        if self._lease:
            self._lease.release()

    def wait_until_ready(self) -> Status:
        """Waits until every node has joined, and returns the status.

        Raises:
            ClusterError: The cluster ended first.
        """
        reporter = ProgressReporter()
        with self._following():
            for status in self._watch():
                reporter.report(status)
                if status.nodes and status.state != "queued":
                    return status
        raise status.error() or ClusterError(f"{self.name} was stopped before it was ready")

    def wait(self, stdout: BinaryIO | None = None, stderr: BinaryIO | None = None) -> int:
        """Waits until the cluster has ended.

        Args:
            stdout: A binary stream to copy the command's standard output to, from its start.
            stderr: The same for its standard error.

        Returns:
            The command's exit code.

        Raises:
            ClusterError: Something other than its command ended the cluster.
        """
        follower = LogFollower(self._store, lambda store: CommandTail(store, stdout, stderr))
        reporter = ProgressReporter()
        with self._following():
            for status in self._watch():
                reporter.report(status)
                follower.copy_up_to(status.attempt)
        if status.nodes and self._store.plan.timeline:
            self._report_timeline()
        error = status.error()
        if error:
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
        workers: bool = False,
    ) -> None:
        """Copies the command's output, during the run or after it.

        For a cluster without a command, it copies the head's log.

        Args:
            stdout: A binary stream to write to. Default: this process's standard output.
            stderr: The same for the command's standard error.
            node: The name of a node, to copy that node's own log instead.
            job: Whether to copy what the scheduler and the job script printed instead.
            follow: Whether to go on until the cluster has ended.
            workers: Whether to copy what Ray's worker processes printed instead, which is the
                output of tasks and actors. It is that of `node`, or else of each node in turn.
        """
        out = stdout or sys.stdout.buffer
        if workers and job:
            raise ConfigError("ask for the workers' logs or the job's, not both")
        latest = self._store.latest()[0]
        if workers:
            self._copy_worker_logs(latest, node, out, follow)
            return
        if node is not None:
            tail = LogTail(latest, self._node_folder(latest, node).log, out)
            self._copy_logs(lambda _: tail.copy_new_output(), latest, follow)
            return

        def tail_of(store: ClusterStore) -> Tail:
            if job:
                return LogTail(store, store.job_log(store.attempt), out)
            if not store.plan.command:
                return LogTail(store, store.attempt.node(0).log, out)
            return CommandTail(store, out, stderr or sys.stderr.buffer)

        self._copy_logs(LogFollower(latest, tail_of).copy_up_to, latest, follow)

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: int | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        node: str | None = None,
        tty: bool = False,
        sync: bool = True,
    ) -> int:
        """Waits until the cluster is ready, and runs a command on one of its nodes.

        The command and its tasks keep the code that they began with, whatever is edited later.

        Args:
            command: The program and its arguments. No shell reads them.
            stdin: A file descriptor to pass on as its standard input. Default: none.
            stdout: A binary stream for its standard output. Default: this process's.
            stderr: The same for its standard error.
            node: The name of the node. Default: the head.
            tty: Whether to give it a terminal. All its output then goes to `stdout`, and if
                `stdin` is a terminal, its keys and its size are passed on.
            sync: Whether to bring the cluster up to date with the current folder first.

        Returns:
            The command's exit code.

        Raises:
            ClusterError: The cluster could not be brought up to date, or the current folder is
                another project's.
        """
        if isinstance(command, str) or not command or any("\0" in word for word in command):
            raise ConfigError("the command must be a list of words")
        self._require_running()
        stdout = stdout or sys.stdout.buffer
        stderr = stderr or sys.stderr.buffer
        with self._inside.route().on_one_link():
            if sync:
                self._syncer.before("run")
            code = self._syncer.ticket_for(command)
            if tty:
                return self._inside.terminal(command, node, stdin, stdout, code)
            return self._inside.execute(command, node, stdin, stdout, stderr, code)

    def shell(self, *, node: str | None = None, sync: bool = True) -> int:
        """Waits until the cluster is ready, and runs bash on a node, on this process's terminal.

        Args:
            node: The name of the node. Default: the head.
            sync: Whether to bring the cluster up to date with the current folder first.

        Returns:
            The shell's exit code.
        """
        self._prepare("look", sync)
        return self._inside.terminal((), node, 0, sys.stdout.buffer)

    def forward(
        self, port: int, local_port: int | None = None, *, node: str | None = None
    ) -> Forward:
        """Brings a node's port to this machine's loopback address. On Linux it serves only you.

        After a break in the connection, the next client gets a new one.

        Args:
            port: The port on the node. Nothing needs to listen there yet.
            local_port: The port to listen on here, or 0 for a free one. Default: `port`, or a
                free one if that is taken.
            node: The name of the node. Default: the head.

        Returns:
            The forwarded port. Close it, or use it in a `with` block.
        """
        self._require_running()
        return self._inside.forward(port, local_port, node)

    def jupyter(self, port: int = 0, *, sync: bool = True) -> Forward:
        """Starts JupyterLab on the head, unless it runs already, and forwards its port.

        Args:
            port: The port to listen on here. Default: a free one.
            sync: Whether to bring the cluster up to date with the current folder first.

        Returns:
            The forwarded port, whose `link` opens JupyterLab. Closing it leaves JupyterLab running.

        Raises:
            ClusterError: The cluster's environment has no JupyterLab.
        """
        self._prepare("look", sync)
        return self._inside.jupyter(port)

    def update(
        self,
        *,
        restart: bool = False,
        watch: bool = False,
        queued: bool = True,
        inputs: Sequence[str | Path] = (),
        local_inputs: Sequence[str | Path] = (),
    ) -> bool:
        """Sends the cluster what has changed in the current folder, which must have started it.

        A job that is still queued gets the folder's code and environment, and keeps its place.

        Args:
            restart: Whether changed packages may end whatever Ray holds. They are then always
                built into a whole new environment, even if they are only added.
            watch: Whether to go on after each change, until the cluster ends.
            queued: Whether a queued job may be changed. With `watch`, it never is.
            inputs: More data or models for the cluster, as for `up`. Those that it has from this
                machine are always brought up to date.
            local_inputs: The same, with a copy on each node's own disk.

        Returns:
            Whether anything has changed. It is True for a queued job.

        Raises:
            ClusterError: The cluster was left as it was. A file has changed on both sides, a
                restart would end something, the new environment did not work, or the cluster's
                command has started.
            BuildError: The environment cannot be locked or built.
        """
        self._syncer.require_own_folder()
        self._require_alive()
        with self._syncer.adding_inputs(_as_texts(inputs), _as_texts(local_inputs)):
            if self._syncer.replace_in_queue(is_allowed=queued and not watch):
                return True
            self._require_running()
            if watch:
                self._syncer.watch(restart)
            return self._syncer.update(restart)

    def deployed(self) -> Deployed:
        """Which code and which lock the cluster has, and whether its folder has changed since."""
        from launcher.sync.comparison import deployed_on

        return deployed_on(self._store, self._has_outcome())

    def record(self) -> Record | None:
        """What the run was started with, or None if an earlier release started it."""
        return record_of(self._store, self._has_outcome())

    def _has_outcome(self) -> bool:
        return bool(self._final or self._store.latest()[1].outcome)

    def usage(self) -> Usage:
        """How long the cluster has waited and what it has used, during the run or after it."""
        from launcher.usage.report import read_usage

        status = self.status()
        return read_usage(self._store.at_attempt(status.attempt), status)

    def dashboard(self, port: int = 0) -> Tunnel:
        """Opens a tunnel from this machine's loopback address to Ray's dashboard.

        Args:
            port: The port to listen on. Default: a free one.

        Returns:
            The tunnel. Close it, or use it in a `with` block.
        """
        from launcher.api.dashboard import open_tunnel

        store, _ = self._require_running()
        return open_tunnel(store, port)

    def open_jobs(self) -> Jobs:
        """A client for Ray's Jobs API on this cluster. It does not need Ray to be installed.

        Once the cluster has ended, it can still list the jobs and print their logs.
        """
        from launcher.api.job_cluster import open_jobs

        store, record = self._store.latest()
        has_ended = bool(self._final or record.is_last) and store.plan.has_job_folders
        if has_ended:
            next(status for status in self._watch() if status.state != "stopping")
        elif record.outcome or record.members.is_restarting or not record.ready:
            store, _ = self._require_running()
        return open_jobs(
            store, has_ended, self._require_alive, lambda: self._syncer.before("submit")
        )

    def pull(
        self,
        paths: Sequence[str | Path] = (),
        output: str | Path | None = None,
        *,
        overwrite: bool = False,
    ) -> list[Path]:
        """Copies results to this machine, during the run or after it.

        On Kubernetes, a complete pull after the end deletes the volume that was made for them.

        Args:
            paths: The files or folders to copy. Default: all of `output_dir`, and what the command
                wrote in its copy of the working folder.
            output: The folder to copy them to. Default: `results/NAME`, or `results/NAME-runN` for
                an earlier run of the name.
            overwrite: Whether to replace files here that have other contents.

        Returns:
            The files that were written.

        Raises:
            ClusterError: A file here has other contents, and was kept. The rest are copied.
        """
        from launcher.lifecycle.pull import Pull

        if self._store.result_roots and self.status().state == "stopping":  # it is saving them
            next(status for status in self._watch() if status.state != "stopping")
        pull = Pull(self._store.latest()[0], self.reference, _as_texts(paths), output)
        return pull.run("overwrite" if overwrite else "refuse")

    def down(self, *, force: bool = False) -> Status:
        """Stops the cluster, and waits until its nodes are released. Results and logs stay.

        Args:
            force: Whether to cancel the job at once, without first asking the head to stop.

        Returns:
            The final status.
        """
        from launcher.lifecycle.stop import stop

        self._disconnect()
        doubt = self._doubt
        try:
            if doubt:
                detail = f"{doubt.detail}\nonly the site knows which run of {self.name} is live"
                raise AccessError(doubt.message, detail=detail, hint=doubt.hint)
            self._require_consent()
            ended = self._final or self._note_if_ended(stop(self._store, force))
            if self._store.holds_objects():  # from now on, only this machine's copy has its logs
                cluster_index.remember(self._store)
            self._store.dispose()
        except AccessError as error:
            entry = cluster_index.file_of(self._store)
            if entry.exists():
                error.detail += (
                    f"\nif the site is gone for good, deleting {entry} forgets the cluster"
                )
            raise
        cluster_index.note_end(self._store, ended)
        ended = self._labelled(ended)
        if ended.claim:
            log.info(
                "pvc:%s holds the results until `launcher pull %s`", ended.claim, self.reference
            )
        return ended

    def _require_consent(self) -> None:
        owner = "" if self._final else self.other_owner
        if owner not in ("", self._confirmed_owner) and not self.status().ending:
            hint = f"--yes, or confirm_owner({owner!r}) in Python"
            raise ClusterError(f"{self.reference} belongs to {owner}", hint=hint)

    @cached_property
    def _syncer(self) -> Syncer:
        from launcher.sync.syncer import Syncer

        return Syncer(self._store, self._inside.route, self._require_alive)

    def _prepare(self, purpose: Purpose, sync: bool) -> None:
        self._require_running()
        if sync:
            self._syncer.before(purpose)

    def _require_running(self) -> tuple[ClusterStore, Ready]:
        """Waits until the cluster is ready. Raises ClusterError if it has ended."""
        store, record = self._store.latest()
        while record.members.is_restarting and not record.outcome:
            time.sleep(1)
            self._require_alive()
            store, record = self._store.latest()
        while not record.ready:
            self.wait_until_ready()
            store, record = self._store.latest()
        if record.outcome or self._final:
            self._require_alive()
        return store, record.ready

    def _require_alive(self) -> None:
        if self._store.latest()[1].outcome or self.status().ending:
            name = self.reference
            raise ClusterError(f"{name} has ended", hint=f"launcher status {name}")

    def _watch(self) -> Iterator[Status]:
        from launcher.lifecycle.watch import watch

        return (self._labelled(self._note_if_ended(each)) for each in watch(self._store))

    def _labelled(self, status: Status) -> Status:
        """Adds what only the search for the cluster could tell: its place among its namesakes."""
        return replace(self._with_claim(status), run=self.run, reference=self.reference)

    def _with_claim(self, status: Status) -> Status:
        """A claim can be deleted long after the ending, and from any machine."""
        with suppress(AccessError):
            if status.claim and status.ending and not self._store.holds_claim():
                return replace(status, claim="")
        return status

    def _note_if_ended(self, status: Status) -> Status:
        """Keeps the final status of a remote cluster here, so that it never needs a login again."""
        store = self._store
        is_news = status.ending and not store.is_on_this_machine and status != self._final
        with suppress(AccessError, OSError):
            if is_news and store.exists():  # a missing folder may be on storage that comes back
                status = self._final = self._with_claim(status)
                cluster_index.note_end(store, status)
        return status

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Retries while the connection is down.

        Raises AccessError if the login needs a password and there is no terminal.
        """
        try:
            with self._store.without_deadline():
                yield
        except AccessError as error:
            raise left_running(error, self.reference) from None

    def _disconnect(self) -> None:
        ray_driver = sys.modules.get("launcher.api.ray_driver")
        if ray_driver:
            ray_driver.disconnect(self._store)
        if self._jobs_tunnel:
            self._jobs_tunnel.close()
        if self._lease:
            self._lease.end()

    def _report_timeline(self) -> None:
        root = self._store.site_root
        if not root:
            log.info("`launcher pull %s` fetches Ray's timeline", self.reference)
        elif root.host.glob(self.output_dir, "timeline.json"):
            log.info("Saved Ray's timeline to %s", self.output_dir / "timeline.json")
        else:
            log.warning("Ray's timeline could not be saved")

    def _copy_logs(self, copy: Callable[[int], None], store: ClusterStore, follow: bool) -> None:
        """Calls `copy` with the latest attempt's number: once, or until the cluster has ended."""
        if not follow:
            copy(store.attempt.number)
            return
        with self._following():
            for status in self._watch():
                copy(status.attempt)

    def _copy_worker_logs(
        self, store: ClusterStore, node: str | None, out: BinaryIO, follow: bool
    ) -> None:
        names = store.nodes_by_folder()
        if node is not None:
            self._node_folder(store, node)  # raises if there has never been such a node
            names = {folder: name for folder, name in names.items() if name == node}
        distinct = list(dict.fromkeys(names.values()))
        if follow and len(distinct) > 1:
            hint = f"--node, with one of {shortened(distinct)}"
            raise ConfigError("the workers of only one node can be followed", hint=hint)
        tails = [worker_tail(store, folder, name, out) for folder, name in names.items()]

        def copy(_: int) -> None:
            for tail in tails:
                tail.copy_new_output()

        self._copy_logs(copy, store, follow)
        if not any(tail.has_output for tail in tails):
            log.info("No output of Ray's workers has been saved on %s", node or "any node")

    def _node_folder(self, store: ClusterStore, name: str) -> NodeFolder:
        """Where a name was used twice, the first node that is there wins over the others."""
        folders = {each: NodeFolder(folder) for folder, each in store.nodes_by_folder().items()}
        present = reversed(store.read_state().members.nodes)
        folders |= {node.name: store.node_folder(node.id) for node in present if node.id}
        if name not in folders:
            message = f"{self.reference} has no node {name!r}"
            raise ClusterError(message, hint=suggest(name, folders))
        return folders[name]

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def __repr__(self) -> str:
        return f"<Cluster {self.reference} on {self._store.plan.site}>"

    def _repr_html_(self) -> str:
        return notebook.table(self.status(or_unknown=True))


def _as_texts(paths: Sequence[str | Path] | str | Path) -> list[str]:
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]


def status_all(clusters: Sequence[Cluster]) -> list[Status]:
    """Returns the status of each cluster, and asks each site's scheduler only once for them.

    If a cluster's site cannot be reached, its state is `unknown` and its `reason` says why.

    Args:
        clusters: What `get_all` or `ls` returned.
    """
    from launcher.lifecycle.status import statuses_of

    live = [each for each in clusters if not each._final]
    found = dict(zip(live, statuses_of([each._store for each in live]), strict=True))
    return [each._labelled(each._final or each._note_if_ended(found[each])) for each in clusters]


def unnamed_node_count(cluster: Cluster) -> int:
    """Counts the head and the unnamed workers as `Cluster.scale` does, with those still to come."""
    from launcher.lifecycle.scale import present_size

    cluster.wait_until_ready()
    return present_size(cluster._store, UNNAMED_GROUP)


def left_running(error: AccessError, name: str) -> AccessError:
    """The same error, with a line that says how to pick the cluster up again."""
    detail = f"{error.detail}\nthe job goes on: `launcher wait {name}` picks it up again"
    return type(error)(error.message, detail=detail, hint=error.hint)
