"""The public API. The command line is a thin layer over it."""

from __future__ import annotations

import atexit
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from launcher import control, settings, submission
from launcher import record as records
from launcher.backends import get_backend
from launcher.errors import ClusterError, ConfigError, LauncherError, suggest
from launcher.node.attempt import Outcome
from launcher.progress import log
from launcher.record import Record
from launcher.status import Node, Status, status_of
from launcher.watching import Narrator, Tail, watch

# How long a cluster has to stop by itself, and then to go once its job is cancelled.
_GENTLE_SECONDS = 75
_CANCEL_SECONDS = 120


class Cluster:
    """A handle on a cluster, running or ended. Leaving a `with` block stops it."""

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def name(self) -> str:
        return self._record.plan.name

    @property
    def output_dir(self) -> Path:
        """The lasting folder that the command and its tasks know as LAUNCHER_OUTPUT_DIR."""
        return self._record.attempt.output

    def status(self) -> Status:
        return status_of(self._record)

    def nodes(self) -> tuple[Node, ...]:
        return self.status().nodes

    def wait_until_ready(self) -> Status:
        """Returns once every node has joined. Raises ClusterError if they never do."""
        narrator = Narrator()
        for status in watch(self._record):
            narrator.tell(status)
            if status.nodes:
                return status
        raise status.error() or ClusterError(f"{self.name} was stopped before it was ready")

    def wait(self, stdout: BinaryIO | None = None, stderr: BinaryIO | None = None) -> int:
        """Waits for the end, copying the command's output to the streams given.

        Returns the command's exit code. Raises ClusterError if something else ended it.
        """
        attempt = self._record.attempt
        pairs = ((attempt.stdout, stdout), (attempt.stderr, stderr))
        tails = [Tail(path, sink) for path, sink in pairs if sink]
        narrator = Narrator()
        for status in watch(self._record):
            narrator.tell(status)
            for tail in tails:
                tail.pass_on()
        if status.nodes and self._record.plan.timeline:
            if (timeline := self.output_dir / "timeline.json").exists():
                log.info("Saved Ray's timeline to %s", timeline)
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
        attempt, out = self._record.attempt, stdout or sys.stdout.buffer
        if job:
            tails = [Tail(attempt.job_log, out)]
        elif node is not None or not self._record.plan.command:
            tails = [Tail(attempt.node(0 if node is None else self._rank(node)) / "log", out)]
        else:
            tails = [Tail(attempt.stdout, out), Tail(attempt.stderr, stderr or sys.stderr.buffer)]
        for _ in watch(self._record) if follow else [None]:
            for tail in tails:
                tail.pass_on()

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
        attempt = self._record.attempt
        if not attempt.ready.exists():
            self.wait_until_ready()
        if attempt.outcome():
            raise ClusterError(f"{self.name} has ended", hint=f"launcher status {self.name}")
        streams = (stdout or sys.stdout.buffer, stderr or sys.stderr.buffer)
        return control.execute(self._record, command, stdin, *streams)

    def down(self, *, force: bool = False) -> Status:
        """Stops the cluster and waits until its nodes are released. Results and logs stay."""
        atexit.unregister(self._down_at_exit)
        record = self._record
        if record.ended.exists() or record.attempt.finished.exists():
            return self._await_ending(_CANCEL_SECONDS)
        if (status := self.status()).ending:
            return status
        with suppress(OSError):  # a full disk must not keep a cluster alive
            record.attempt.claim(Outcome("stopped", 0))
        if not force and record.attempt.head.exists():
            control.ask_to_stop(record)
            with suppress(ClusterError):
                return self._await_ending(_GENTLE_SECONDS)
        get_backend(record.plan.backend).cancel(record)
        return self._await_ending(_CANCEL_SECONDS)

    def _await_ending(self, seconds: float) -> Status:
        deadline = time.monotonic() + seconds
        for status in watch(self._record):
            if not status.ending and time.monotonic() > deadline:
                raise ClusterError(
                    f"{self.name} has not stopped after {seconds:g} s",
                    hint=f"launcher status {self.name}, or launcher down {self.name} --force",
                )
        return status

    def _down_at_exit(self) -> None:
        try:
            self.down()
        except LauncherError as error:
            log.warning("%s", error)

    def _rank(self, node: str) -> int:
        count = self._record.plan.resources.nodes
        names = [self._record.attempt.node_name(rank) for rank in range(count)]
        if node not in names:
            raise ClusterError(f"{self.name} has no node {node!r}", hint=suggest(node, names))
        return names.index(node)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def __repr__(self) -> str:
        return f"<Cluster {self.name} on {self._record.plan.site}>"


def up(
    command: Sequence[str] = (),
    *,
    site: str | Path | None = None,
    name: str | None = None,
    env: str | Path | None = None,
    artifact: str | Path | None = None,
    format: str | None = None,
    nodes: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    memory: str | None = None,
    time: str | None = None,
    account: str | None = None,
    partition: str | None = None,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    mounts: Sequence[str] = (),
    timeline: bool = False,
    auth: bool = True,
    detach: bool = False,
) -> Cluster:
    """Starts a cluster, locking and building whatever is missing. The options are `launcher up`'s.

    It returns once the cluster is ready, and the cluster ends when this process exits. With
    `detach` it returns once the job is queued, and the cluster is on its own.
    """
    request = settings.gather(
        site,
        env=env and str(env),
        artifact=artifact and str(artifact),
        format=format,
        nodes=nodes,
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        time=time,
        account=account,
        partition=partition,
    )
    record = submission.draw_up(
        request,
        name=name,
        command=command,
        workdir=workdir,
        setenv=setenv or {},
        mounts=mounts,
        timeline=timeline,
        auth=auth,
        dry_run=False,
    ).prepare()
    cluster = Cluster(record)
    try:
        submission.submit(record)
        if not detach:
            atexit.register(cluster._down_at_exit)
            cluster.wait_until_ready()
    except KeyboardInterrupt:
        cluster.down()
        raise
    return cluster


def ls(site: str | Path | None = None) -> list[Cluster]:
    """The clusters at `site`, or at every site used from this machine; oldest first."""
    found = []
    for root in _roots(site):
        for record in records.records_in(root):
            try:
                found.append((record.plan.created, record.attempt.plan.stat().st_mtime, record))
            except ConfigError as error:
                log.warning("%s", error)
    return [Cluster(entry[2]) for entry in sorted(found, key=lambda entry: entry[:2])]


def get(name: str | None = None, site: str | Path | None = None) -> Cluster:
    """The cluster called `name`. With no name: the one that is live, or else the newest."""
    if name is None:
        candidates = ls(site)
    else:
        records.check_name(name)
        found = filter(None, (records.latest(root, name) for root in _roots(site)))
        candidates = [Cluster(record) for record in sorted(found, key=lambda r: r.plan.created)]
    if not candidates:
        names = [cluster.name for cluster in ls(site)[-8:]]
        if name and names:
            raise ClusterError(f"there is no cluster {name!r}", hint=suggest(name, names))
        raise ClusterError("there is no cluster", hint="launcher up; or --site, to look elsewhere")
    if len(candidates) == 1:
        return candidates[0]
    live = [(cluster, status) for cluster in candidates if not (status := cluster.status()).ending]
    if len(live) > 1:
        listed = ", ".join(f"{status.name} on {status.site}" for _, status in live)
        hint = "add --site" if name else "name one"
        raise ClusterError(f"there are several clusters: {listed}", hint=hint)
    return live[0][0] if live else candidates[-1]


def _roots(site: str | Path | None) -> list[Path]:
    own = settings.choose_site(site).root()
    return [own] if site else list(dict.fromkeys([own, *records.known_roots()]))
