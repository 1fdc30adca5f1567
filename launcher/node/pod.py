"""The agent as the first process of a KubeRay pod, where the nodes share no files.

The head's folder stands for the cluster's. Workers send their part of it over their links.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from .attempt import FAILURE_CODE, Outcome, publish
from .head import Head, Member
from .pod_record import INPUTS, ROOM, PodRecord, key_of
from .setting import Failure, Ports, Setting, say
from .wire import STDOUT, Link
from .worker import Worker

HOME = Path("/launcher")
CLUSTER, WORKDIR = HOME / "cluster", HOME / "workdir"
# A pod has a network of its own, and KubeRay's Service and probes expect Ray's usual ports.
PORTS = Ports(agent=6378, gcs=6379, dashboard=8265, health=52365, metrics=8080)
_CLEARING_SECONDS = 300
_SIGNALLED = "its pod was deleted, evicted or preempted"


def live(role: str) -> None:
    terminated, terminal = threading.Event(), os.dup(1)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    restarted = CLUSTER.exists()
    setting = PodSetting(int(role != "head"))
    log = os.open(setting.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    shown = [
        Growth(f) for f in (setting.folder / "log", setting.attempt.stdout, setting.attempt.stderr)
    ]
    _every(1, lambda: [os.write(terminal, file.more()) for file in shown])
    if restarted and setting.rank:
        say("this container was restarted, and the head has given it up")
    else:
        agent = PodWorker(setting) if setting.rank else PodHead(setting, restarted)
        agent.live()
        if agent.signalled:
            terminated.set()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # KubeRay would start a pod that exits again, so it stays until it is removed.
    while not terminated.wait(0.2):
        pass
    for file in shown:
        os.write(terminal, file.more())


class PodSetting(Setting):
    def __init__(self, rank: int) -> None:
        attempt, temp = CLUSTER / "attempts/1", Path("/tmp/launcher")
        for folder in (attempt / "nodes" / str(rank), temp):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("plan.json", "secrets.json"):
            shutil.copyfile(INPUTS / "inputs" / name, CLUSTER / name)
        given = {
            "attempt": attempt,
            "rank": rank,
            "name": socket.gethostname(),
            "shell": os.getpid(),
        }
        given.update({"staged-at": sys.prefix, "staged-kb": 0, "store": "/dev/shm"})
        given.update(short=temp, temp=temp, spill=temp / "spill")
        super().__init__([f"--{option}={value}" for option, value in given.items()])
        self.ports, self.address, self.spill = PORTS, os.environ["LAUNCHER_POD_IP"], temp / "spill"
        if self.plan["kube"]["open_dashboard"]:
            self.dashboard_host = "0.0.0.0"
        if not rank:
            self.resources = {**self.resources, **(self.resources["head"] or {})}
        lasting = self.plan["kube"]["lasting"]
        self.attempt.output = Path(lasting, "output") if lasting else self.attempt.output
        self.ray_logs = Path(lasting, "ray", self.name) if lasting else None
        (self.folder / "name").write_text(self.name)

    def prepare(self) -> None:
        self.attempt.output.mkdir(parents=True, exist_ok=True)
        if "LAUNCHER_DATA_DIR" in self.plan["variables"]:
            Path(self.plan["variables"]["LAUNCHER_DATA_DIR"]).mkdir(parents=True, exist_ok=True)
        if self.plan["snapshot"]:
            WORKDIR.mkdir(exist_ok=True)
            archive = b"".join(
                part.read_bytes() for part in sorted(INPUTS.glob("inputs/workdir.*"))
            )
            tar = ["tar", "-xz", "--no-same-owner", "--warning=no-timestamp", "-C", str(WORKDIR)]
            if subprocess.run(tar, input=archive).returncode:
                raise Failure("the working folder could not be unpacked")
            Path(f"{WORKDIR}.taken").touch()


class PodHead(Head):
    def __init__(self, setting: Setting, restarted: bool) -> None:
        super().__init__(setting)
        self._record, self._restarted = PodRecord(self.attempt, setting.plan), restarted
        self._saving, self._joining = threading.Lock(), threading.Lock()
        self._ranks = iter(self._workers)
        self._behind: dict[Link, dict[Path, int]] = {}  # how far each client has read each file
        self._logged, self._is_first = 0, False

    def run(self) -> None:
        saved = self._insist(self._record.saved)
        if key_of(self.attempt, self.attempt.started) in saved:
            how = "restarted, most likely for want of memory" if self._restarted else "replaced"
            raise Failure(f"the node was lost: its pod was {how}")
        self._is_first = True
        self.attempt.started.touch()
        self._insist(self._record.save_signs)
        limit = self.setting.resources["time"] + _CLEARING_SECONDS
        self._insist(lambda: self._record.set_timer(limit))
        _every(0.2, lambda: self._save(self._record.save_signs))
        _every(30, lambda: self._save(self._save_recent_logs))
        super().run()

    def outcome(self, kind: str, message: str, rank: int | None = None) -> Outcome:
        signalled = kind == "signalled"
        return super().outcome(*(("failed", _SIGNALLED) if signalled else (kind, message)), rank)

    def live(self) -> None:
        try:
            super().live()
        finally:
            self._let_clients_catch_up()
            self._saving.acquire()  # for good: nothing may overwrite the last word
            self._leave_record()

    def _leave_record(self) -> None:
        """A head that takes a lost one's place must keep what that one had saved."""
        record, attempt = self._record, self.attempt
        steps: list[Callable[[], object]] = []
        if self._is_first or self._restarted:
            steps += [self._save_results, record.save_logs]
        with suppress(OSError):
            if key_of(attempt, attempt.finished) in record.saved():
                steps = []
            else:
                steps += [attempt.finished.touch, record.save_signs]
        for step in [*steps, record.release]:
            try:
                self._insist(step, 5 if self.signalled else 60)
            except Failure as error:
                say(str(error))

    def _save_results(self) -> None:
        lost = [] if self.setting.plan["kube"]["lasting"] else self._record.save_results()
        outcome = self.attempt.outcome()
        if lost and outcome and outcome.kind == "exited":
            note = f"these results were too large to keep: {', '.join(lost[:5])}"
            self.attempt.outcome_file.unlink()
            self.attempt.claim(outcome._replace(message=f"{note}\n  try: --mount pvc:NAME:/PATH"))

    def _save_recent_logs(self) -> None:
        """In case this pod is lost with no time to save them whole."""
        files = (self.attempt.stdout, self.attempt.stderr, self.setting.folder / "log")
        size = sum(file.stat().st_size for file in files if file.exists())
        if size != self._logged:
            self._record.save_logs(ROOM // 16)
            self._logged = size

    def _save(self, step: Callable[[], None]) -> None:
        with self._saving:
            step()

    def _insist(self, step: Callable[[], Any], seconds: float = 60) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return step()
            except OSError as error:
                if time.monotonic() > deadline or getattr(error, "code", 0) == 404:
                    raise Failure(f"cannot use the Kubernetes API: {error}") from None
            time.sleep(1)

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
                request["rank"] = next(self._ranks, 0)
            if not request["rank"]:
                return  # it takes the place of one whose loss is ending the cluster
            self.attempt.node(request["rank"]).mkdir(exist_ok=True)
            (self.attempt.node(request["rank"]) / "name").write_text(request["name"])
        if request["do"] == "read":
            self._serve_reads(link)
        else:
            super().serve(link, request)

    def hear_from(self, rank: int, member: Member, message: dict[str, Any]) -> None:
        super().hear_from(rank, member, message)
        if "log" in message:
            with (self.attempt.node(rank) / "log").open("ab") as log:
                log.write(os.fsencode(message["log"]))
        if "failure" in message:
            phase, text = message["failure"]
            self.attempt.claim(Outcome("failed", FAILURE_CODE, phase, rank, text))

    def _serve_reads(self, link: Link) -> None:
        read = self._behind[link] = {}
        try:
            while True:
                asked = link.hear()
                path, data = CLUSTER / asked["path"], b""
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(asked["offset"])
                    data = file.read(asked["limit"])
                link.send(STDOUT, data)
                read[path] = asked["offset"] + len(data)
        finally:
            del self._behind[link]


class PodWorker(Worker):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        publish(self.attempt.head, {"addresses": [os.environ["FQ_RAY_IP"]], "port": PORTS.agent})
        self._log, self._sending = Growth(setting.folder / "log"), threading.Lock()
        _every(1, self._send_log)

    def report(self, outcome: Outcome) -> None:
        message = _SIGNALLED if outcome.kind == "signalled" else outcome.message
        if outcome.rank:
            with suppress(OSError, Failure):
                link = self.link or self.join(patient=False)
                self._send_log()
                link.tell(failure=[outcome.phase, message])

    def live(self) -> None:
        super().live()
        with suppress(OSError):
            self._send_log()
        if self.link:
            self.link.close()

    def _send_log(self) -> None:
        with self._sending:
            text = self._log.more() if self.link else b""
            if text and self.link:
                self.link.tell(log=os.fsdecode(text))


class Growth:
    """What has been added to a file since the last look."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def more(self) -> bytes:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(1 << 20)
            self._offset += len(data)
            return data
        return b""


def _every(seconds: float, step: Callable[[], object]) -> None:
    def repeat() -> None:
        pause = seconds
        while not threading.Event().wait(pause):
            try:
                step()
                pause = seconds
            except OSError:
                pause = max(seconds, 3)

    threading.Thread(target=repeat, daemon=True).start()
