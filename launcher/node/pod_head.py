"""The head in a pod. Its folder stands for the cluster's, and it saves that before it goes."""

from __future__ import annotations

import itertools
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from .attempt import FAILURE_CODE, Outcome
from .context import Failure, Lost, NodeContext, say
from .head import Head
from .limits import Lease
from .members import Member
from .pod_common import SIGNALLED, every
from .pod_layout import CLUSTER
from .pod_record import CLAIM, ROOM, PodRecord, key_of, retry_api
from .wire import STDOUT, Link

_CLEARING_SECONDS, _LEASE_SECONDS, _QUEUE_SECONDS = 300, 1800, 7 * 86400


class PodHead(Head):
    def __init__(self, context: NodeContext, restarted: bool) -> None:
        super().__init__(context)
        self._record, self._restarted = PodRecord(self.attempt, context.plan), restarted
        self._saving, self._joining = threading.Lock(), threading.Lock()
        self._ranks = itertools.count(1)
        self._behind: dict[Link, dict[Path, int]] = {}  # how far each client has read each file
        self._logged, self._is_first = 0, False
        self.goes_again = False

    def run(self) -> None:
        try:
            saved = retry_api(self._record.saved)
        except Failure as error:
            # With no record to write to, the pod's own status is all that a client can see.
            with suppress(OSError):
                Path("/dev/termination-log").write_text(f"the head {error}")
            os._exit(1)
        if key_of(self.attempt.started) in saved:
            how = "restarted, most likely for want of memory" if self._restarted else "replaced"
            raise Lost(f"the node was lost: its pod was {how}")
        self._is_first = True
        self.attempt.started.touch()
        retry_api(self._record.save_signs)
        retry_api(self._wind_timer)
        every(_LEASE_SECONDS / 6, self._wind_timer)
        every(0.2, lambda: self._save(self._record.save_signs))
        every(30, lambda: self._save(self._save_recent_logs))
        super().run()

    def outcome(self, kind: str, message: str, rank: int | None = None) -> Outcome:
        signalled = kind == "signalled"
        return super().outcome(*(("lost", SIGNALLED) if signalled else (kind, message)), rank)

    def live(self) -> None:
        try:
            super().live()
        finally:
            self._let_clients_catch_up()
            self._saving.acquire()  # for good: nothing may overwrite the last word
            self._leave_record()

    def lease(self) -> Lease:
        key = key_of(self.attempt.lease)
        return Lease(self.context.plan["lease"], lambda: self._record.saved().get(key, ""))

    def _wind_timer(self) -> None:
        """If this pod's node dies, nobody winds it again. Half an hour rides out an API outage."""
        left = (self._walltime.end or float("inf")) - time.time()
        self._record.set_timer(int(min(left + _CLEARING_SECONDS, _LEASE_SECONDS)))

    def _leave_record(self) -> None:
        """A head that takes a lost one's place must keep what that one had saved."""
        record, attempt = self._record, self.attempt
        steps: list[Callable[[], object]] = []
        if self._is_first or self._restarted:
            steps += [self._save_results, record.save_logs]
        with suppress(OSError):
            saved = record.saved()
            if key_of(attempt.finished) in saved:
                steps = []
            else:
                self.goes_again = CLAIM not in saved and self._mark_restart()
                steps += [attempt.finished.touch, record.save_signs]
        for step in [*steps, self._await_restart if self.goes_again else record.release]:
            try:
                retry_api(step, 5 if self.signalled else 60)
            except Failure as error:
                say(str(error))

    def _mark_restart(self) -> bool:
        outcome = self.attempt.outcome()
        if not (outcome and outcome.kind in ("walltime", "lost") and self.context.may_restart):
            return False
        self.attempt.again.write_text(outcome.kind)
        return True

    def _await_restart(self) -> None:
        """Kueue may keep a cluster that it has preempted waiting for long."""
        queued = _QUEUE_SECONDS if self.context.resources["partition"] else 0
        self._record.set_timer(queued + self.context.plan["start_timeout"])

    def _save_results(self) -> None:
        lost = [] if self.context.plan["kube"]["lasting"] else self._record.save_results()
        outcome = self.attempt.outcome()
        if lost and outcome and outcome.kind == "exited":
            note = f"these results were too large to keep: {', '.join(lost[:5])}"
            self.attempt.outcome_file.unlink()
            self.attempt.claim(outcome._replace(message=f"{note}\n  try: --mount pvc:NAME:/PATH"))

    def _save_recent_logs(self) -> None:
        """In case this pod is lost with no time to save them whole."""
        files = (self.attempt.stdout, self.attempt.stderr, self.context.folder / "log")
        size = sum(file.stat().st_size for file in files if file.exists())
        if size != self._logged:
            self._record.save_logs(ROOM // 16)
            self._logged = size

    def _save(self, step: Callable[[], None]) -> None:
        with self._saving:
            step()

    def _let_clients_catch_up(self) -> None:
        """The record keeps only the end of a long output, and a client should miss none of it."""

        def caught_up() -> bool:
            places = [place for read in list(self._behind.values()) for place in list(read.items())]
            return all(not path.exists() or path.stat().st_size <= at for path, at in places)

        self.children.wait(lambda: self.signalled or caught_up(), 60)

    def lateness(self) -> str:
        return f"{len(self.not_ready())} of {len(self._workers)} workers have not joined"

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        if request["do"] == "join":
            with self._joining:
                rank = next(self._ranks)
            request["id"] = str(rank) if rank in self._workers else f"0.{rank}"
            self.attempt.node(rank).mkdir(exist_ok=True)
            (self.attempt.node(rank) / "name").write_text(request["name"])
        if request["do"] == "read":
            self._serve_reads(link)
        else:
            super().serve(link, request)

    def hear_from(self, member: Member, message: dict[str, Any]) -> None:
        super().hear_from(member, message)
        rank = int(member.id.rpartition(".")[2])
        if "log" in message:
            with (self.attempt.node(rank) / "log").open("ab") as log:
                log.write(os.fsencode(message["log"]))
        if "failure" in message and member.is_vital:
            kind, phase, text = message["failure"]
            self.attempt.claim(Outcome(kind, FAILURE_CODE, phase, rank, text))

    def _serve_reads(self, link: Link) -> None:
        read = self._behind[link] = {}
        try:
            while True:
                asked = link.receive_message()
                path, data = CLUSTER / asked["path"], b""
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(asked["offset"])
                    data = file.read(asked["limit"])
                link.send(STDOUT, data)
                read[path] = asked["offset"] + len(data)
        finally:
            del self._behind[link]
