"""Ray's processes on this node."""

from __future__ import annotations

import json
import subprocess
import sys
from contextlib import suppress
from typing import Any

from . import network
from .attempt import load, tail
from .children import Child, Children
from .context import Failure, Lost, NodeContext, ray_release, say
from .log_copy import LogCopy


def own_program(*arguments: str) -> list[str]:
    return [sys.executable, "-I", sys.argv[0], *arguments]


class RayNode:
    """`ray start` runs without --block: the agent adopts the daemons and sees each one end."""

    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context, self._children = context, children
        self._temp_dir = context.short / "ray"  # Ray opens it to all, but its parent is private
        self._report = context.short / "started.json"
        self._gcs_report = context.short / "gcs.json"
        self._logs = self._temp_dir / "session_latest/logs"
        self.log_copy = LogCopy(self._logs, context.ray_logs)
        self._starter: Child | None = None
        self._vital: dict[str, Child] = {}
        self.facts: dict[str, Any] = {}

    def preload(self, env: dict[str, str]) -> None:
        role = "head" if self._context.is_head else "worker"
        argv = own_program("ray-start", role, str(self._context.short))
        self._starter = self._children.spawn(argv, env=env, stdin=subprocess.PIPE)

    def start(self, address: str, head: str | None) -> None:
        context, share = self._context, self._context.share()
        context.spill.mkdir(exist_ok=True)
        options = {
            "node-ip-address": address,
            "node-name": context.name,
            "num-cpus": share["cpus"],
            "num-gpus": share["gpus"],
            "memory": share["heap"],
            "object-store-memory": share["object_store"],
            "plasma-directory": context.store,
            "object-spilling-directory": context.spill,
            "temp-dir": self._temp_dir,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": context.ports.health,
        }
        if not context.ports.health and ray_release() < [2, 55]:
            # Given 0, it listens on one port and looks for a job's logs on another.
            options["dashboard-agent-listen-port"] = network.free_port()
        if context.ports.metrics:
            options["metrics-export-port"] = context.ports.metrics
        if head:
            options["address"] = head
        else:
            options["port"] = context.ports.gcs
            options["include-dashboard"] = "true"
            options["dashboard-host"] = context.dashboard_host
            options["dashboard-port"] = context.ports.dashboard
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += [] if head else ["--head", "--disable-usage-stats"]
        say("ray start " + " ".join(flags))
        order = {
            "flags": flags,
            "address": address,
            "temp_dir": str(self._temp_dir),
            "dashboard_home": str(context.short / "dashboard-home"),
            "report": str(self._report),
            "gcs_report": str(self._gcs_report),
        }
        assert self._starter and self._starter.popen and self._starter.popen.stdin
        with suppress(BrokenPipeError), self._starter.popen.stdin as pipe:  # `check` says why
            pipe.write(json.dumps(order).encode())
        self.facts = {
            "name": context.name,
            "address": address,
            "prefix": context.staged_at,
            "temp_dir": str(self._temp_dir),
            **share,
        }
        self.log_copy.start()

    def is_up(self) -> bool:
        if not self._vital and self._starter and self._starter.code == 0:
            for name in ("gcs_server", "raylet") if self._context.is_head else ("raylet",):
                child = self._children.adopted(name)
                if not child:
                    raise Failure(f"Ray's {name} ended as it started\n{self._last_words(name)}")
                self._vital[name] = child
            self._children.note_daemons()
        return bool(self._vital)

    @property
    def gcs(self) -> str:
        """Known before the rest of the head is up, so that the workers can start meanwhile."""
        return load(self._gcs_report) or ""

    @property
    def node_id(self) -> str:
        return str(load(self._report)["node_id"])

    def has_ended(self) -> bool:
        return any(child.code is not None for child in self._vital.values())

    @property
    def dashboard(self) -> str:
        return f"http://{load(self._report)['dashboard']}"

    def check(self) -> None:
        if self._starter and self._starter.code:
            said = tail(self._context.folder / "log")
            raise Failure(f"Ray did not start (code {self._starter.code})\n{said}")
        for name, child in self._vital.items():
            if child.code is not None:
                how = f"signal {child.code - 128}" if child.code > 128 else f"code {child.code}"
                raise Lost(
                    f"the node was lost: Ray's {name} ended with {how}\n{self._last_words(name)}"
                )

    def _last_words(self, name: str) -> str:
        return tail(self._logs / f"{name}.err", 6) or tail(self._logs / f"{name}.out", 3)
