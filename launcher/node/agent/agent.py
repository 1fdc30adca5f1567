"""The base class of the head's and the workers' agents: waiting, health checks and shutdown."""

from __future__ import annotations

import os
import signal
import socket
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, Callable, Collection

from ..access.access import NodeAccess
from ..host import variables
from ..host.children import TICK, Children, is_alive
from ..host.context import NodeContext
from ..host.liveness import AwakeClock, start_heartbeat
from ..host.memory import start_memory_guard
from ..host.storage import StorageCheck
from ..inputs.node_inputs import NodeInputs
from ..protocol.constants import (
    CODE_TICKET,
    FOLDER_TICKET,
    FROZEN_CODE_VARIABLE,
    JOB_TICKET_VARIABLE,
)
from ..protocol.errors import NodeError, NodeLostError, overdue
from ..protocol.files import LocalFiles, has_appeared
from ..protocol.log import log
from ..protocol.outcome import Outcome, OutcomeKind
from ..protocol.schema import NodeFacts
from ..protocol.wire import serve_forever, start_thread
from ..ray.ray_node import RayNode
from ..updates.blob_store import BlobStore
from ..updates.command_code import CommandCode
from ..updates.environments import Environments
from ..usage.recorder import UsageRecorder

if TYPE_CHECKING:
    from ..access.jobs import Job


class AttemptEnded(Exception):
    """The attempt has ended. `outcome` is None if this node has none to record."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome


class Agent:
    """Runs Ray on one node until the attempt ends, and leaves no process behind."""

    environments_class = Environments

    def __init__(self, context: NodeContext) -> None:
        self.context = context
        self.attempt = context.attempt
        self.children = Children()
        self.ray = RayNode(context, self.children)
        self.storage_check = StorageCheck(context)
        self.usage = UsageRecorder(context, self.children, self.ray)
        self.access = NodeAccess(
            context, self.children, self.ray, self.visitors_environment, self.note_work
        )
        self.blobs = BlobStore(context.updates_dir / "blobs")
        self.inputs = NodeInputs(context)
        self.environments = self.environments_class(context)
        self.next_environment = ""  # where the next agent is to run, if one follows this one
        self._command_code = CommandCode(context, self.blobs, self.fetch_blobs)
        self.env: dict[str, str] = {}
        self.phase = "starting"
        self.signalled = False
        self.clock = AwakeClock()
        self.start_deadline: float = context.plan["start_timeout"]  # on that clock
        self._daemons_last_ran = 0.0
        self._next_poll = 0.0

    def run(self) -> None:
        """Starts Ray and does this node's work. Returns or raises when the node is to end."""
        raise NotImplementedError

    def command_environment(self) -> dict[str, str]:
        """Returns the variables of a command, which are the tasks' and a few more."""
        env = {
            # Ray sets this for each task, but libraries in a command would count the host's cores.
            "OMP_NUM_THREADS": str(self.context.resources["cpus"]),
            **self.env,
        }
        self.add_command_variables(env)
        variables.record_additions(env, self.context.secrets["environment"])
        return env

    def visitors_environment(self, code: str = "") -> dict[str, str]:
        """Returns the variables of a client's command. Without a ticket, it sees today's code."""
        env = self.command_environment()
        env.pop(FROZEN_CODE_VARIABLE, None)
        if code:
            env[FROZEN_CODE_VARIABLE] = self._command_code.index_of(code)
        return env

    def add_command_variables(self, env: dict[str, str]) -> None:
        """Adds what only the head, or only a worker, can tell a command."""
        raise NotImplementedError

    def note_work(self) -> None:
        """Restarts the cluster's idle timeout. Any thread may call it, many times a second."""
        raise NotImplementedError

    def find_job(self, ticket: str) -> Job:
        """Returns a submitted job, whose folders this node can then see. Raises OSError."""
        raise NotImplementedError

    def fetch_blobs(self, names: Collection[str]) -> None:
        """Makes sure that this node has these blobs. Raises OSError."""
        self.blobs.fetch(None, names, {})

    def before_ray_stops(self) -> None:
        """Does the part of the shutdown that needs Ray to be running."""

    def after_children_end(self) -> None:
        """Does the part of the shutdown that needs every child process to have ended."""

    def check_health(self) -> None:
        """Raises if anything that the cluster depends on has ended."""
        if self.signalled:
            raise AttemptEnded(self.outcome("signalled", "the node was told to end"))
        if not is_alive(self.context.script_pid):
            raise NodeLostError("the node was lost: its script was killed")
        if self.environments.has_failed():
            raise AttemptEnded
        self.ray.check()
        self._check_for_frozen_daemon()
        self.storage_check.check()

    def report(self, outcome: Outcome) -> None:
        """Makes the outcome known to the other nodes and to clients."""
        LocalFiles().create_file(self.context.job.outcome, outcome.encode())

    def main(self) -> None:
        """Runs the node to its end, reports the outcome, and ends every child process."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, self._on_signal)
        start_heartbeat(self.context.socket_dir / "heartbeat")
        outcome = self._run_to_end()
        try:
            if outcome:
                log(f"{outcome.kind}: {outcome.message or outcome.code}")
                with suppress(OSError):
                    if self.signalled or not self.environments.blame(outcome, self.context.name):
                        self.report(outcome)
            self.usage.stop()
            self.before_ray_stops()
        finally:
            self.children.end_all(grace=1.5)
            self.after_children_end()
            self.context.release()
            self.usage.save()
            self.ray.log_copy.copy_new()
        if self.next_environment and not self.signalled:
            self.environments.leave_for(self.next_environment)

    def _run_to_end(self) -> Outcome | None:
        try:
            if not self.context.secrets and has_appeared(self.attempt.outcome):
                return None  # the cluster has ended, and deleted them, while this node was staging
            self.context.prepare()
            workdir = self.context.plan["workdir"]
            try:
                os.chdir(workdir)
            except OSError as error:
                raise NodeError(
                    f"cannot enter the working folder {workdir}: {error.strerror}\n"
                    "try: --workdir with a folder that the nodes share"
                ) from None
            self.context.raise_limits()
            self.env = self.context.environment()
            self.inputs.add_variables(self.env)
            self._serve_jobs()
            start_memory_guard(self.context, self.env)
            self.storage_check.start(self.env)
            self.run()
        except AttemptEnded as ended:
            return ended.outcome
        except NodeLostError as error:
            return self.outcome("lost", str(error))
        except (NodeError, OSError) as error:
            return self.outcome("failed", str(error))
        except Exception:
            return self.outcome("failed", f"a bug in launcher's agent\n{traceback.format_exc()}")
        return None

    def _serve_jobs(self) -> None:
        """Listens for the processes of submitted jobs, in a folder that only the user can enter."""
        path = str(self.context.socket_dir / "jobs")
        server = socket.socket(socket.AF_UNIX)
        server.bind(path)
        os.chmod(path, 0o600)
        server.listen(socket.SOMAXCONN)

        def serve(process: socket.socket) -> None:
            from ..access.jobs import answer_process  # most clusters are never sent a job

            answer_process(process, self._job_of)

        start_thread(serve_forever, server, serve)
        names = (JOB_TICKET_VARIABLE, FROZEN_CODE_VARIABLE, CODE_TICKET)
        self.context.hooks.add(self.env, "job", path, *names)

    def _job_of(self, ticket: str) -> object:
        if ticket == FOLDER_TICKET:
            return {"workdir": self.context.plan["workdir"], "variables": {}}
        if not ticket.startswith(CODE_TICKET):
            return self.find_job(ticket)
        index = self._command_code.index_of(ticket)
        return {"workdir": "", "variables": {FROZEN_CODE_VARIABLE: index}}

    def outcome(self, kind: OutcomeKind, message: str) -> Outcome:
        """Returns an outcome that blames this node."""
        return Outcome(kind, phase=self.phase, rank=self.context.rank, message=message)

    def begin_step(self) -> None:
        """Gives the whole start timeout to a step that depends on no other node."""
        self.start_deadline = self.clock.read() + self.context.plan["start_timeout"]

    def wait_for(self, condition: Callable[[], object], late: str = "") -> None:
        """Polls until `condition` is true, checking the cluster's health meanwhile.

        If `late` is given, the step's deadline applies, and `late` is the message when it passes.
        """
        began = time.monotonic()
        while True:
            self.children.reap()
            self.check_health()
            if condition():
                return
            if late and self.clock.read() > self.start_deadline:
                raise NodeError(overdue(self.context.plan["start_timeout"], late))
            self.pause(waited=time.monotonic() - began)

    def await_inputs(self) -> None:
        self.wait_for(self.inputs.has_begun, "this node is still copying or checking the inputs")

    def pause(self, waited: float) -> None:
        """Sleeps between two polls of a wait that has lasted `waited` seconds so far."""
        time.sleep(TICK)

    def poll_outcome(self) -> None:
        """Raises AttemptEnded if an outcome is on file. Polls slowly, to spare shared storage."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + (2 if self.phase == "running" else 0.5)
            with suppress(OSError):  # a transient storage error is no reason to end
                if any(map(has_appeared, {self.context.job.outcome, self.attempt.outcome})):
                    raise AttemptEnded

    def facts(self) -> NodeFacts:
        notices = self.context.folder / "notices"
        lines = notices.read_text().splitlines() if notices.exists() else []
        return self.ray.facts(list(dict.fromkeys(lines)))

    def _check_for_frozen_daemon(self) -> None:
        now = self.clock.read()
        if now < self._daemons_last_ran + 1:
            return
        frozen = self.ray.stopped_daemon()
        if not frozen:
            self._daemons_last_ran = now
        elif now > self._daemons_last_ran + self.context.plan["lost_timeout"]:
            raise NodeLostError(f"the node was lost: Ray's {frozen} is frozen")

    def _on_signal(self, *_: object) -> None:
        self.signalled = True
