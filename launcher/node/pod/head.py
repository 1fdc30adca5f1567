"""The head's agent in a pod. The cluster's folder is local there, so it is saved in ConfigMaps."""

from __future__ import annotations

import itertools
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from ..agent.head import Head
from ..agent.limits import Lease
from ..host.context import NodeContext
from ..protocol.attempt import FAILURE_CODE, Outcome, OutcomeKind, publish, publish_text
from ..protocol.constants import MIB, USAGE_FILE
from ..protocol.errors import NodeError, NodeLostError
from ..protocol.log import log
from ..protocol.pod_layout import CLAIM, CLUSTER, HANDOVERS, RAY_RESULTS, key_of, kube_settings
from ..protocol.wire import STDOUT, Link
from ..protocol.worker_logs import WORKER_OUTPUT
from ..scaling.autoscaler import NodeSupply
from ..scaling.members import Member
from .common import SIGNALLED, WorkerOutputRelay, every
from .record import CAPACITY, PodRecord, retry_api
from .supply import ReplicaSupply
from .tls import await_certificate

_CLEANUP_SECONDS = 300  # how long after the walltime the timer removes the cluster
_TIMER_SECONDS = 1800  # long enough to outlast an outage of the API
_MOST_HANDOVERS = 3
_MOST_RESULTS = 100
_MOST_WORKER_OUTPUT = 256 * MIB
_QUEUE_SECONDS = 7 * 86400


def _mark_with_time(marker: Path) -> None:
    """A ConfigMap keeps no time for each key, so the marker itself says when it was made."""
    publish_text(marker, f"{time.time():.3f}")


class PodHead(Head):
    def __init__(self, context: NodeContext, restarted: bool) -> None:
        super().__init__(context)
        self._record = PodRecord(self.attempt, context.plan)
        self._restarted = restarted  # whether an earlier container ran in this pod
        self._saving = threading.Lock()
        self._joining = threading.Lock()
        # The first pods of each group to join get its ranks, and any others a later number.
        self._free_ranks = {group.name: iter(group.ranks) for group in self._groups}
        self._later_numbers = itertools.count(self._worker_ranks.stop)
        self._read_offsets: dict[Link, dict[Path, int]] = {}  # for each client and file
        self._saved_log_bytes = 0
        self._room_for_output = _MOST_WORKER_OUTPUT
        self._is_first = False  # whether this is the attempt's first head
        self.runs_again = False
        self._output = WorkerOutputRelay(
            self.ray.log_copy.source, context.name, lambda text: self._keep_output(0, text)
        )

    def run(self) -> None:
        try:
            saved = retry_api(self._record.saved)
        except NodeError as error:
            # With no record to write to, the pod's own status is all that a client can see.
            with suppress(OSError):
                Path("/dev/termination-log").write_text(f"the head {error}")
            os._exit(1)
        if key_of(self.attempt.started) in saved:
            how = "restarted, most likely for want of memory" if self._restarted else "replaced"
            raise NodeLostError(f"the node was lost: its pod was {how}")
        self._is_first = True
        _mark_with_time(self.attempt.started)
        retry_api(self._record.save_state)
        retry_api(self._extend_timer)
        every(_TIMER_SECONDS / 6, self._extend_timer)
        every(0.2, lambda: self._save_locked(self._record.save_state))
        every(1, self._output.send_new)
        every(30, lambda: self._save_locked(self._save_recent_logs))
        await_certificate(self)
        super().run()

    def check_health(self) -> None:
        if self.signalled and not (self.attempt.ready.exists() or self.attempt.outcome()):
            with suppress(NodeError):
                retry_api(self._hand_over, 5)
        super().check_health()

    def _hand_over(self) -> None:
        """Leaves the attempt to the pod that replaces this one, since nothing has run yet.

        OpenShift AI 2 deletes a first head that lacks a pull secret, and Kueue may preempt a start.
        """
        with self._saving:
            saved = self._record.saved()
            handovers = int(saved.get(HANDOVERS, 0))
            if CLAIM in saved or handovers >= _MOST_HANDOVERS:
                return
            self._extend_timer_for_restart()
            self._record.retract_state(handovers + 1)
            os._exit(0)  # the workers must not be told to stop

    def outcome(self, kind: OutcomeKind, message: str, rank: int | None = None) -> Outcome:
        if kind == "signalled":
            return super().outcome("lost", SIGNALLED, rank)
        return super().outcome(kind, message, rank)

    def main(self) -> None:
        try:
            super().main()
        finally:
            with suppress(OSError):
                self._output.send_new()
            with suppress(OSError):
                self._note_ray_results()
            self._let_clients_catch_up()
            self._saving.acquire()  # never released, so that nothing overwrites the final record
            self._save_final_record()

    def follow_groups(self) -> None:
        """Does nothing, since the RayCluster has the pods of every group."""

    def check_groups(self) -> None:
        """Does nothing, since a worker pod tells the head of its failure."""

    def node_supply(self) -> NodeSupply:
        return ReplicaSupply(self._record, self._groups)

    def start_lease(self) -> Lease:
        key = key_of(self.attempt.lease)
        return Lease(self.context.plan["lease"], lambda: self._record.saved().get(key, ""))

    def _extend_timer(self) -> None:
        """Postpones the cluster's removal. If this pod's node dies, the timer runs out."""
        left = (self._walltime.end or float("inf")) - time.time()
        self._record.set_timer(int(min(left + _CLEANUP_SECONDS, _TIMER_SECONDS)))

    def _save_final_record(self) -> None:
        """Saves the results, logs and outcome, then removes the cluster unless it restarts.

        A head that replaces a lost one keeps what that one had saved.
        """
        record = self._record
        attempt = self.attempt
        steps: list[Callable[[], object]] = []
        if self._is_first or self._restarted:
            steps += [self._save_results, record.save_logs]
        with suppress(OSError):
            saved = record.saved()
            if key_of(attempt.finished) in saved:
                steps = []
            else:
                self.runs_again = CLAIM not in saved and self._mark_restart()
                steps += [lambda: _mark_with_time(attempt.finished), record.save_state]
        steps.append(self._extend_timer_for_restart if self.runs_again else record.release)
        for step in steps:
            try:
                retry_api(step, 5 if self.signalled else 60)
            except NodeError as error:
                log(str(error))

    def _mark_restart(self) -> bool:
        """Records that another attempt follows, if one should. Returns whether it does."""
        outcome = self.attempt.outcome()
        if not (outcome and outcome.kind in ("walltime", "lost") and self.context.may_restart):
            return False
        self.attempt.again.write_text(outcome.kind)
        return True

    def _extend_timer_for_restart(self) -> None:
        """Allows time for the next start. Kueue may keep a preempted cluster queued for days."""
        queued = _QUEUE_SECONDS if self.context.plan["resources"]["partition"] else 0
        self._record.set_timer(queued + self.context.plan["start_timeout"])

    def _save_results(self) -> None:
        if kube_settings(self.context.plan)["lasting"]:
            return  # they are on a PVC already
        lost = self._record.save_results()
        outcome = self.attempt.outcome()
        if lost and outcome and outcome.kind == "exited":
            note = f"these results were too large to keep: {', '.join(lost[:5])}"
            self.attempt.outcome_file.unlink()
            message = f"{note}\n  try: --mount pvc:NAME:/PATH"
            self.attempt.set_outcome_if_unset(outcome._replace(message=message))

    def _note_ray_results(self) -> None:
        """Lists what Ray Tune or Train wrote to this pod's home, for `pull` to mention."""
        since = self.attempt.started.stat().st_mtime
        folder = Path(self.env.get("HOME", "/"), "ray_results")
        written = {path.parent for path in folder.glob("*/*") if path.lstat().st_mtime >= since}
        if written:
            publish(self.attempt.folder / RAY_RESULTS, sorted(map(str, written))[:_MOST_RESULTS])

    def _keep_output(self, rank: int, text: bytes) -> None:
        """Keeps to one allowance for all pods, since a pod that fills its disk is evicted."""
        if self._room_for_output <= 0:
            return
        self._room_for_output -= len(text)
        if self._room_for_output <= 0:
            text += b"\n[launcher left out the rest of the cluster's worker logs]\n"
        with (self.attempt.node(rank) / WORKER_OUTPUT).open("ab") as file:
            file.write(text)

    def _save_recent_logs(self) -> None:
        """Saves the ends of the logs, in case this pod is lost before it can save them whole."""
        files = [self.attempt.stdout, self.attempt.stderr, self.context.folder / "log"]
        files += self.attempt.folder.glob(f"nodes/*/{WORKER_OUTPUT}")
        files += self.attempt.folder.glob(f"nodes/*/{USAGE_FILE}")
        size = sum(file.stat().st_size for file in files if file.exists())
        if size != self._saved_log_bytes:
            self._record.save_logs(CAPACITY // 16)
            self._saved_log_bytes = size

    def _save_locked(self, step: Callable[[], None]) -> None:
        with self._saving:
            step()

    def _let_clients_catch_up(self) -> None:
        """Waits until clients have read all the output, since the record keeps only its end."""

        def caught_up() -> bool:
            # Other threads change these dictionaries, so iterate over copies.
            return all(
                not path.exists() or path.stat().st_size <= offset
                for offsets in list(self._read_offsets.values())
                for path, offset in list(offsets.items())
            )

        self.children.wait(lambda: self.signalled or caught_up(), 60)

    def describe_late_workers(self) -> str:
        return f"{len(self.unready_ranks())} of {len(self._worker_ranks)} workers have not joined"

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        if request["do"] == "join":
            with self._joining:
                request["rank"] = next(self._free_ranks[request["group"]], None)
                rank = request["rank"] or next(self._later_numbers)
            request["id"] = str(rank) if request["rank"] else f"0.{rank}"
            self.attempt.node(rank).mkdir(exist_ok=True)
            (self.attempt.node(rank) / "name").write_text(request["name"])
        if request["do"] == "read":
            self._serve_reads(link)
        else:
            super().serve(link, request)

    def handle_message(self, member: Member, message: dict[str, Any]) -> None:
        super().handle_message(member, message)
        rank = int(member.id.rpartition(".")[2])
        if "log" in message:
            with (self.attempt.node(rank) / "log").open("ab") as file:
                file.write(os.fsencode(message["log"]))
        if "worker_output" in message:
            with suppress(OSError):  # a full disk must not look like the loss of that node
                self._keep_output(rank, os.fsencode(message["worker_output"]))
        if "usage" in message:
            with suppress(OSError):
                publish_text(self.attempt.node(rank) / USAGE_FILE, message["usage"])
        if "failure" in message and member.is_required:
            kind, phase, text = message["failure"]
            self.attempt.set_outcome_if_unset(Outcome(kind, FAILURE_CODE, phase, rank, text))

    def _serve_reads(self, link: Link) -> None:
        """Answers a client's requests for parts of files, until it disconnects."""
        offsets: dict[Path, int] = {}
        self._read_offsets[link] = offsets
        try:
            while True:
                request = link.receive_message()
                path = CLUSTER / request["path"]
                data = b""
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(request["offset"])
                    data = file.read(request["limit"])
                link.send(STDOUT, data)
                if path.name != USAGE_FILE:  # nobody follows that
                    offsets[path] = request["offset"] + len(data)
        finally:
            del self._read_offsets[link]
