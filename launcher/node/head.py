"""The head's agent: gathers the workers, runs the command, and decides when it is all over."""

from __future__ import annotations

import os
import socket
import subprocess
import threading
from contextlib import closing, suppress
from typing import Any

from . import network
from .agent import Agent, AttemptEnded
from .attempt import AGAIN_CODE, Outcome, publish
from .children import Child
from .commands import launch_error, serve_exec
from .constants import RELEASED
from .context import Failure, NodeContext, ray_version, say
from .limits import Idleness, Lease, Walltime
from .members import Member, Members
from .ray_client import ClientServer
from .ray_node import own_program
from .wire import Link, pipe, serve_forever


class Head(Agent):
    def __init__(self, context: NodeContext) -> None:
        super().__init__(context)
        self._workers = range(1, context.resources["nodes"])
        self._members = Members(context.name)
        self._own: dict[str, Any] = {}
        self._listed: dict[str, Any] = {}
        self._command: Child | None = None
        self._stop_asked = False
        self._walltime = Walltime(context)
        self._idleness = Idleness(context, self.children)
        self._client_server = ClientServer(context, self.children)
        self._lease: Lease | None = None

    def run(self) -> None:
        self.ray.preload(self.env)
        self._lease = self.lease()
        self.ray.start(self._open_port(), head=None)
        self.wait_for(lambda: self.ray.gcs, "Ray has not started")
        self._members.send_message(gcs=self.ray.gcs)
        self.wait_for(self.ray.is_up, "Ray has not started")
        self.wait_for(lambda: not self.not_ready(), self.lateness)
        self.wait_for(lambda: self.storage.passed, "the storage has not answered")

        self.env["RAY_ADDRESS"] = self.ray.gcs
        # Ray sets this for each task, but libraries in a command would count the host's cores.
        self.env.setdefault("OMP_NUM_THREADS", str(self.context.resources["cpus"]))
        self.env.update(self._walltime.variables(), LAUNCHER_ATTEMPT=self.attempt.folder.name)
        self._publish_ready()
        if self.context.plan["command"]:
            raise AttemptEnded(self._ending_of(self._run_command()))
        self._idleness.touch()
        dashboard = self.ray.dashboard
        self.wait_for(lambda: self._idleness.is_over(self.env, dashboard))
        raise AttemptEnded(Outcome("idle", 0))

    def watch(self) -> None:
        if self._stop_asked:
            raise AttemptEnded(Outcome("stopped", 0))
        super().watch()
        for member in self._members.all():
            if member.gone and member.is_vital:
                message = f"the node was lost: {member.gone}"
                raise AttemptEnded(self.outcome("lost", message, int(member.id)))
        if self._walltime.is_over():
            raise AttemptEnded(self.outcome("walltime", ""))
        if self._lease and self._lease.has_run_out:
            raise AttemptEnded(Outcome("abandoned", 0))
        if self._command:
            self._walltime.warn_when_due(self._command)
        if self.phase == "running":
            self._publish_members()
        self.look_for_outcome()

    def wind_down(self) -> None:
        was_running, self.phase = self.phase == "running", "stopping"
        if self._command:
            self.children.end_group(self._command, grace=4)
        if was_running and self.context.plan["timeline"]:
            self._save_timeline()
        # Workers go first: one that outlives its head spends a minute looking for it.
        self._members.send_message(stop=True)
        members = self._members.all()
        self.children.wait(lambda: self.signalled or all(m.gone for m in members), 10)

    def lease(self) -> Lease:
        """The owner touches a file, which works on a full disk too."""
        seconds, attempt = self.context.plan["lease"], self.attempt

        def mark() -> str:
            with attempt.lease.open() as file:  # opening it makes NFS look again
                released = file.read().strip() == RELEASED
                return RELEASED if released else str(os.fstat(file.fileno()).st_mtime_ns)

        age = attempt.started.stat().st_mtime - attempt.lease.stat().st_mtime if seconds else 0
        return Lease(seconds, mark, max(0, age))

    def _open_port(self) -> str:
        """Lets the workers in, and returns an address of ours that they can all reach."""
        context = self.context
        given = network.LOOPBACK if context.one_host else context.address
        addresses = [given] if given else network.candidates(context.plan["interface"])
        # A pod's port is forwarded to its loopback address.
        listening = addresses[0] if len(addresses) == 1 and not context.address else ""
        server = socket.create_server((listening, context.ports.agent), backlog=1024)
        threading.Thread(target=serve_forever, args=(server, self._admit), daemon=True).start()
        publish(self.attempt.head, {"addresses": addresses, "port": server.getsockname()[1]})
        if len(addresses) == 1:
            return addresses[0]
        self.wait_for(lambda: all(map(self._members.get, self._workers)), self.lateness)
        # Each took the first that worked, so the last of those is one that none is known to lack.
        reached = [member.via for member in self._members.all()]
        return max(reached, key=addresses.index, default=addresses[0])

    def not_ready(self) -> list[int]:
        found = ((rank, self._members.get(rank)) for rank in self._workers)
        return [rank for rank, member in found if not member or not member.facts]

    def lateness(self) -> str:
        late = [rank for rank in self._workers if not self._members.get(rank)] or self.not_ready()
        return "these have not joined: " + ", ".join(map(self.attempt.node_name, late))

    def _publish_ready(self) -> None:
        self._own = {**self.facts(), "id": "0"}
        self._listed = self._members.listing(self._own)
        ready = {"address": self.ray.gcs, "dashboard": self.ray.dashboard, **self._listed}
        ready.update(ray=ray_version(), python=self.context.python, deadline=self._walltime.end)
        self.phase = "running"
        publish(self.attempt.ready, ready)
        say("the cluster is ready")

    def _publish_members(self) -> None:
        if self._members.changed.is_set():
            self._members.changed.clear()
            listing = self._members.listing(self._own)
            try:
                if listing != self._listed:
                    publish(self.attempt.members, listing)
                    self._listed = listing
            except OSError:
                self._members.changed.set()

    def _run_command(self) -> int:
        argv = self.context.plan["command"]
        with self.attempt.stdout.open("ab") as out, self.attempt.stderr.open("ab") as err:
            try:
                command = self._command = self.children.spawn(
                    argv, env=self.env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
                )
            except OSError as error:
                code, complaint = launch_error(argv, error)
                err.write(complaint)
                return code
        self.wait_for(lambda: command.code is not None)
        assert command.code is not None
        return command.code

    def _ending_of(self, code: int) -> Outcome:
        if code == AGAIN_CODE and self._walltime.warned and self.context.may_restart:
            return self.outcome("walltime", "")
        if code:  # a command can notice a lost node before we do, and that is not its own failure
            self._members.call_roll()
            self.wait_for(self._members.all_answered)
        return Outcome("exited", code, self.phase, 0)

    def _save_timeline(self) -> None:
        try:
            self.ray.check()
        except Failure:
            return  # there is nobody left to ask
        path = self.attempt.output / "timeline.json"
        saver = self.children.spawn(own_program("timeline", str(path)), env=self.env)
        self.children.wait(lambda: saver.code is not None or self.signalled, 45)

    def _admit(self, connection: socket.socket) -> None:
        with suppress(OSError), closing(Link(connection)) as link:
            link.authenticate(self.context.secrets["key"], b"head", b"caller")
            self.serve(link, link.receive_message())

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        wish = request["do"]
        if wish == "join":
            self._follow(Member(link, request["id"], request["name"], request["via"]))
        elif wish == "stop":
            self._stop_asked = True
        elif self.phase != "running":
            return
        elif wish == "exec":
            with self._idleness.in_use():
                serve_exec(link, request["argv"], self.env, self.children)
        elif wish == "dashboard":
            self._relay(link, int(self.ray.dashboard.rpartition(":")[2]))
        elif wish == "client":
            self._idleness.touch()
            try:
                self._relay(link, self._client_server.port(self.env))
            except Failure as failure:
                link.send_message(failure=str(failure))
        elif wish == "drain":
            self._members.drain(request["ids"], request["seconds"])
            link.send_message(draining=True)

    def hear_from(self, member: Member, message: dict[str, Any]) -> None:
        member.receive_message(message)

    def _relay(self, link: Link, port: int) -> None:
        """From its answer on, the link carries that port's own bytes."""
        with socket.create_connection((network.LOOPBACK, port)) as service:
            service.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.send_message(relaying=True)
            threading.Thread(target=pipe, args=(link.socket, service), daemon=True).start()
            pipe(service, link.socket)

    def _follow(self, member: Member) -> None:
        try:
            self._members.admit(member)
            member.link.answer_beats(self.context.plan["lost_timeout"])
            while True:
                self.hear_from(member, member.link.receive_message())
                self._members.changed.set()
        except OSError as error:
            member.gone = f"the head no longer hears from it ({error})"
            self._members.changed.set()
            if not member.is_vital and self.phase == "running":
                say(f"{member.name} {member.last_words or 'was lost'}")
