"""The head's agent: gathers the workers, runs the command, and decides when it is all over."""

from __future__ import annotations

import socket
import subprocess
import threading
import time
from contextlib import closing, suppress
from typing import Any

from . import network
from .agent import Agent, Over
from .attempt import Outcome, publish
from .children import Child
from .commands import launch_error, serve_exec
from .ray_node import own_program
from .setting import Setting, say
from .wire import Link, pour, serve_forever


class Member:
    """A worker, as the head sees it."""

    def __init__(self, link: Link, via: str) -> None:
        self.link = link
        self.via = via  # which of the head's addresses it reached
        self.facts: dict[str, Any] | None = None
        self.gone = ""


class Head(Agent):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._workers = range(1, setting.resources["nodes"])
        self._members: dict[int, Member] = {}
        self._news: dict[str, object] = {}  # all that the workers were told, for latecomers
        self._telling = threading.Lock()
        self._command: Child | None = None
        self._stop_asked = False
        self._began = time.monotonic()

    def run(self) -> None:
        self.ray.preload(self.env)
        self.ray.start(self._open_port(), head=None)
        self.wait_for(self.ray.is_up, "Ray has not started")
        self._tell_workers(gcs=self.ray.gcs)
        self.wait_for(lambda: not self.not_ready(), self.lateness)
        self.wait_for(lambda: self.storage.passed, "the storage has not answered")

        self.env["RAY_ADDRESS"] = self.ray.gcs
        # Ray sets this for each task, but libraries in a command would count the host's cores.
        self.env.setdefault("OMP_NUM_THREADS", str(self.setting.resources["cpus"]))
        self.phase = "running"
        nodes = [self.facts(), *(self._members[rank].facts for rank in self._workers)]
        ready = {"address": self.ray.gcs, "dashboard": self.ray.dashboard, "nodes": nodes}
        publish(self.attempt.ready, ready)
        say("the cluster is ready")
        if self.setting.plan["command"]:
            raise Over(Outcome("exited", self._run_command(), self.phase, 0))
        self.wait_for(lambda: False)

    def watch(self) -> None:
        if self._stop_asked:
            raise Over(Outcome("stopped", 0))
        super().watch()
        for rank, member in list(self._members.items()):
            if member.gone:
                raise Over(self.outcome("failed", f"the node was lost: {member.gone}", rank))
        limit = self.setting.resources["time"]
        if limit and not self.setting.plan["queued"] and time.monotonic() - self._began > limit:
            raise Over(self.outcome("walltime", ""))
        self.look_for_outcome()

    def wind_down(self) -> None:
        was_running, self.phase = self.phase == "running", "stopping"
        if self._command:
            self.children.end_group(self._command, grace=4)
        if was_running and self.setting.plan["timeline"]:
            self._save_timeline()
        # Workers go first: one that outlives its head spends a minute looking for it.
        self._tell_workers(stop=True)
        members = list(self._members.values())
        self.children.wait(lambda: self.signalled or all(m.gone for m in members), 10)

    def _open_port(self) -> str:
        """Lets the workers in, and returns an address of ours that they can all reach."""
        setting = self.setting
        given = network.LOOPBACK if setting.one_host else setting.address
        addresses = [given] if given else network.candidates(setting.plan["interface"])
        # A pod's port is forwarded to its loopback address.
        listening = addresses[0] if len(addresses) == 1 and not setting.address else ""
        server = socket.create_server((listening, setting.ports.agent), backlog=1024)
        threading.Thread(target=serve_forever, args=(server, self._admit), daemon=True).start()
        publish(self.attempt.head, {"addresses": addresses, "port": server.getsockname()[1]})
        if len(addresses) == 1:
            return addresses[0]
        self.wait_for(lambda: len(self._members) == len(self._workers), self.lateness)
        # Each took the first that worked, so the last of those is one that none is known to lack.
        reached = [member.via for member in self._members.values()]
        return max(reached, key=addresses.index, default=addresses[0])

    def not_ready(self) -> list[int]:
        return [r for r in self._workers if r not in self._members or not self._members[r].facts]

    def lateness(self) -> str:
        late = [rank for rank in self._workers if rank not in self._members] or self.not_ready()
        return "these have not joined: " + ", ".join(map(self.attempt.node_name, late))

    def _run_command(self) -> int:
        argv = self.setting.plan["command"]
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

    def _save_timeline(self) -> None:
        try:
            self.ray.check()
        except Exception:
            return  # there is nobody left to ask
        path = self.attempt.output / "timeline.json"
        saver = self.children.spawn(own_program("timeline", str(path)), env=self.env)
        self.children.wait(lambda: saver.code is not None or self.signalled, 45)

    def _tell_workers(self, **news: object) -> None:
        with self._telling:
            self._news.update(news)
            for member in self._members.values():
                with suppress(OSError):
                    member.link.tell(**news)

    def _admit(self, connection: socket.socket) -> None:
        with suppress(OSError), closing(Link(connection)) as link:
            link.authenticate(self.setting.secrets["key"], b"head", b"caller")
            self.serve(link, link.hear())

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        if request["do"] == "join":
            self._follow(request["rank"], Member(link, request["via"]))
        elif request["do"] == "stop":
            self._stop_asked = True
        elif request["do"] == "exec" and self.phase == "running":
            serve_exec(link, request["argv"], self.env, self.children)
        elif request["do"] == "dashboard" and self.phase == "running":
            self._relay(link, int(self.ray.dashboard.rpartition(":")[2]))

    def hear_from(self, rank: int, member: Member, message: dict[str, Any]) -> None:
        member.facts = message.get("facts", member.facts)

    def _relay(self, link: Link, port: int) -> None:
        """From its answer on, the link carries that port's own bytes."""
        with socket.create_connection((network.LOOPBACK, port)) as service:
            link.tell(relaying=True)
            threading.Thread(target=pour, args=(link.socket, service), daemon=True).start()
            pour(service, link.socket)

    def _follow(self, rank: int, member: Member) -> None:
        try:
            with self._telling:
                self._members[rank] = member
                member.link.tell(**self._news)
            member.link.keep_beating(self.setting.plan["lost_timeout"])
            while True:
                self.hear_from(rank, member, member.link.hear())
        except OSError as error:
            member.gone = f"the head no longer hears from it ({error})"
