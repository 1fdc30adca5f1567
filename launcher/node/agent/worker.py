"""A worker's agent: it joins the head, starts Ray, and ends when the head tells it to."""

from __future__ import annotations

import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Collection

from ..host import network, variables
from ..host.children import TICK, Child
from ..host.context import NodeContext
from ..host.wakeups import Wakeups
from ..inputs.copying import PiecesOfHead
from ..protocol.constants import DRAINED
from ..protocol.errors import NodeError
from ..protocol.files import LocalFiles, has_appeared, load
from ..protocol.log import log
from ..protocol.outcome import Outcome
from ..protocol.wire import Link, start_thread
from ..ray.ray_node import agent_command
from .agent import Agent, AttemptEnded

if TYPE_CHECKING:
    from ..access.jobs import Job
    from ..updates.follower import Follower

_PAUSE_IN_WORK_SECONDS = 2  # a running command notes its work more often than this
_LONGEST_PAUSE = 1


class Worker(Agent):
    """Runs a raylet, and keeps a connection to the head, by which each notices the other's loss."""

    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self.link: Link | None = None
        self.told_to_stop = False
        self.draining = False
        self._wakeups = Wakeups()
        self._jobs: dict[str, Job] = {}
        self._fetching_job = threading.Lock()
        self._gcs = ""
        self._heads_variables: dict[str, str] = {}
        self._is_warning_due = False
        self._connection_error = ""
        self._pinged = False
        self._worked_at = float("-inf")  # when a client's command last ran here
        self._drain_until = float("inf")
        self._is_asked_if_idle = False
        self._idle_drain: Child | None = None  # while it asks Ray to let this node go
        self._follower: Follower | None = None

    def run(self) -> None:
        interface = self.context.plan["interface"]
        named = network.candidates(interface) if interface else None
        self.ray.preload(self.env)
        if self.context.sees_input_root:
            self.inputs.begin()
        self._await_head()
        link = self.join(self.connect_timeout())
        if not self.context.sees_input_root:
            root = Path(self.context.plan["input_root"])
            self.inputs.begin(PiecesOfHead(root, self.another_link))
        if not self.context.plan["command"]:
            from ..updates.follower import Follower

            parts = (self.children, self.blobs, self.environments, self.inputs)
            self._follower = Follower(self.context, *parts, self.fetch_blobs, link.send_message)
        threading.Thread(target=self._listen, args=(link,), daemon=True).start()

        self.wait_for(lambda: self._gcs)  # the head keeps this deadline, and knows who is late
        self.begin_step()
        self.env.update(self._heads_variables)
        if not self.draining:
            self.await_inputs()
            self.wait_for(self._has_caught_up, "the cluster's latest update has not arrived")
            address = named[0] if named else self.context.address
            self.ray.start(address or network.address_towards(self._gcs.split(":")[0]), self._gcs)
            self.wait_for(self.ray.is_up, "Ray has not started")
            self.wait_for(lambda: self.storage_check.passed, "the storage has not answered")
            self.usage.start(self.env)
            link.send_message(facts=self.facts())
            self.phase = "running"
            self.wait_for(lambda: self._leaves_as_idle(link) or self.draining)
            self._drain(link)
        link.send_message(leaving=DRAINED)

    def pause(self, waited: float) -> None:
        """Polls ever more slowly, since most of what a worker waits for wakes it."""
        self._wakeups.sleep(min(max(waited / 4, TICK), _LONGEST_PAUSE))

    def add_command_variables(self, env: dict[str, str]) -> None:
        env["RAY_ADDRESS"] = self._gcs
        env.update(variables.proxy_exceptions(env, [self._gcs.partition(":")[0]]))

    def note_work(self) -> None:
        if self.link and time.monotonic() >= self._worked_at + 0.5:
            self._worked_at = time.monotonic()
            with suppress(OSError):
                self.link.send_message(working=True)

    def find_job(self, ticket: str) -> Job:
        from ..access.jobs import fetch_job, link_log

        with self._fetching_job:
            if ticket not in self._jobs:
                head = self.another_link()
                job = fetch_job(head, ticket, self.context, self.blobs, self.fetch_blobs)
                link_log(job, self.ray.log_copy.source)
                self._jobs[ticket] = job
            return self._jobs[ticket]

    def fetch_blobs(self, names: Collection[str]) -> None:
        if self.blobs.lacking(names):
            with closing(self.another_link()) as head:
                head.send_message(do="blobs")
                self.blobs.fetch(head, names, {})

    def _has_caught_up(self) -> bool:
        return not self._follower or self._follower.has_caught_up

    def check_health(self) -> None:
        if self.told_to_stop:
            raise AttemptEnded
        if not ((self.draining or self._idle_drain) and self.ray.has_ended()):
            super().check_health()
        if self._follower:
            self._follower.check()
        if self._connection_error:
            outcome = self.outcome("lost", f"the head was lost: {self._connection_error}")
            # A further job's ranks are its own, so none of them is the head's.
            raise AttemptEnded(outcome if self.context.request else outcome._replace(rank=0))
        if self._is_warning_due:
            self._create_warning_file()
        if not self.link:
            self.poll_outcome()
        elif self._pinged:
            self._pinged = False
            self.link.send_message(present=True)

    def report(self, outcome: Outcome) -> None:
        if self.context.cluster_rank is not None and not self.draining:
            super().report(outcome)
            return
        self.announce_leaving(outcome)
        LocalFiles().create_file(self.context.node.outcome, outcome.encode())

    def announce_leaving(self, outcome: Outcome) -> None:
        """Tells the head why this node is leaving, when the cluster goes on without it."""
        if outcome.kind == "signalled":
            reason = "was ended: its job ran out, or was cancelled or preempted"
        else:
            cause = outcome.message.partition("\n")[0].replace("the node was lost: ", "")
            reason = f"was lost: {cause}"
        with suppress(OSError):
            if self.link:
                self.link.send_message(leaving=reason)

    def connect_timeout(self) -> float:
        """Returns for how many seconds to retry a head that has published its port."""
        plan = self.context.plan
        is_restarting = self.context.is_restarted or has_appeared(self.attempt.restarting)
        return plan["start_timeout"] if is_restarting else plan["lost_timeout"] / 2

    def join(self, seconds: float) -> Link:
        """Connects to the head, retrying for `seconds`, and registers as a worker."""
        context = self.context
        link = self._connect(seconds)
        link.send_message(
            do="join",
            id=context.id,
            name=context.name,
            group=context.group,
            rank=context.cluster_rank,
            environment=context.environment_id,
            via=link.socket.getpeername()[0],
        )
        # Longer than the head waits, so that a worker that is cut off does not blame it first.
        link.send_heartbeats(context.plan["lost_timeout"] * 1.5)
        self.link = link
        return link

    def _create_warning_file(self) -> None:
        """A pod shares no files with the head, and NFS would remember that the file was missing."""
        file = Path(self._heads_variables["LAUNCHER_WARNING_FILE"])
        with suppress(OSError):  # the next check tries again
            file.parent.mkdir(exist_ok=True)
            file.touch()
            self._is_warning_due = False

    def _await_head(self) -> None:
        """Waits for the head to publish its port. The job script keeps this deadline."""
        self.wait_for(lambda: has_appeared(self.attempt.head))

    def _connect(self, seconds: float) -> Link:
        give_up = self.clock.read() + seconds
        while True:
            try:
                head = load(self.attempt.head)
                return Link.to_head(head, self.context.secrets["key"])
            except OSError as error:
                if self.clock.read() > give_up:
                    raise NodeError(
                        f"cannot reach the head: {error}\n"
                        "try: name the nodes' common network as `interface` in the site profile"
                    ) from None
            retry = time.monotonic() + 0.5
            self.wait_for(lambda: time.monotonic() > retry)  # noqa: B023

    def _leaves_as_idle(self, link: Link) -> bool:
        """Asks Ray to let this node go, if the head wants that. Returns whether Ray has agreed."""
        is_asked = self._is_asked_if_idle
        self._is_asked_if_idle = False
        if is_asked and not (self._idle_drain or self._runs_command()):
            argv = agent_command("drain-if-idle", self.ray.node_id)
            self._idle_drain = self.children.spawn(argv, env={**self.env, "RAY_ADDRESS": self._gcs})
        if not self._idle_drain or self._idle_drain.code is None:
            return False
        has_agreed = self._idle_drain.code == 0
        if has_agreed:
            self._mark_draining()
            link.send_message(draining=True)
        self._idle_drain = None
        return has_agreed

    def _runs_command(self) -> bool:
        """Returns whether an `exec` or a shell is busy here, which Ray knows nothing of."""
        return time.monotonic() < self._worked_at + _PAUSE_IN_WORK_SECONDS

    def _mark_draining(self) -> None:
        self.draining = True
        with suppress(OSError):
            self.context.node.draining.touch()

    def _drain(self, link: Link) -> None:
        """Waits until all work has left this node, or the drain's time is up."""
        log("draining")
        report = self.context.socket_dir / "holds.json"
        reported = ""
        argv = agent_command("drain", self.ray.node_id, str(report))
        env = {**self.env, "RAY_ADDRESS": self._gcs}
        drainer = self.children.spawn(argv, env=env)

        def is_drained() -> bool:
            nonlocal reported, drainer
            runs_command = self._runs_command()
            holds = "commands" if runs_command else load(report) or ""
            if holds != reported:
                link.send_message(holds=holds)
                reported = holds
            # A busy GCS is no reason to give up a node's work.
            if drainer.code is not None and not self.ray.has_ended():
                drainer = self.children.spawn(argv, env=env)
            is_empty = self.ray.has_ended() and not runs_command
            return is_empty or time.monotonic() > self._drain_until

        self.wait_for(is_drained)

    def _call_back(self, ticket: str) -> None:
        """Serves a client, which the head joins to a new connection from here."""
        with suppress(OSError), closing(self.another_link()) as link:
            link.send_message(do="call-back", ticket=ticket)
            self.access.serve(link, link.receive_message())

    def another_link(self) -> Link:
        """Returns a new connection to the head that this node has joined."""
        assert self.link
        address, port = self.link.socket.getpeername()[:2]
        return Link.to_head({"addresses": [address], "port": port}, self.context.secrets["key"])

    def handle_message(self, message: dict[str, Any]) -> None:
        """Notes a message of the head's, for the main thread to act on."""
        if "call_back" in message:
            start_thread(self._call_back, message["call_back"])
        if "order" in message and self._follower:
            self._follower.take(message["order"])
        if "drain" in message:
            if message["drain"] is not None:
                self._drain_until = time.monotonic() + message["drain"]
            self._mark_draining()
        self._is_asked_if_idle = self._is_asked_if_idle or "leave_if_idle" in message
        self._heads_variables = message.get("variables", self._heads_variables)
        self._is_warning_due = self._is_warning_due or "warn" in message
        self._gcs = message.get("gcs", self._gcs)
        self._pinged = self._pinged or "roll_call" in message
        self.next_environment = message.get("next_environment", "")
        self.told_to_stop = "stop" in message

    def _listen(self, link: Link) -> None:
        try:
            while not self.told_to_stop:
                self.handle_message(link.receive_message())
                self._wakeups.wake()
        except OSError as error:
            self._connection_error = f"{self.context.name} no longer hears from it ({error})"
            self._wakeups.wake()
