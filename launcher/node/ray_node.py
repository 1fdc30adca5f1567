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
from .log_copy import LogCopy
from .setting import Failure, Lost, Setting, ray_release, say


def own_program(*arguments: str) -> list[str]:
    return [sys.executable, "-I", sys.argv[0], *arguments]


class RayNode:
    """`ray start` runs without --block: the agent adopts the daemons and sees each one end."""

    def __init__(self, setting: Setting, children: Children) -> None:
        self._setting, self._children = setting, children
        self._temp_dir = setting.short / "ray"  # Ray opens it to all, but its parent is private
        self._report = setting.short / "started.json"
        self._gcs_report = setting.short / "gcs.json"
        self._logs = self._temp_dir / "session_latest/logs"
        self.log_copy = LogCopy(self._logs, setting.ray_logs)
        self._starter: Child | None = None
        self._vital: dict[str, Child] = {}
        self.facts: dict[str, Any] = {}

    def preload(self, env: dict[str, str]) -> None:
        role = "head" if self._setting.is_head else "worker"
        argv = own_program("ray-start", role, str(self._setting.short))
        self._starter = self._children.spawn(argv, env=env, stdin=subprocess.PIPE)

    def start(self, address: str, head: str | None) -> None:
        setting, share = self._setting, self._setting.share()
        setting.spill.mkdir(exist_ok=True)
        options = {
            "node-ip-address": address,
            "node-name": setting.name,
            "num-cpus": share["cpus"],
            "num-gpus": share["gpus"],
            "memory": share["heap"],
            "object-store-memory": share["object_store"],
            "plasma-directory": setting.store,
            "object-spilling-directory": setting.spill,
            "temp-dir": self._temp_dir,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": setting.ports.health,
        }
        if not setting.ports.health and ray_release() < [2, 55]:
            # Given 0, it listens on one port and looks for a job's logs on another.
            options["dashboard-agent-listen-port"] = network.free_port()
        if setting.ports.metrics:
            options["metrics-export-port"] = setting.ports.metrics
        if head:
            options["address"] = head
        else:
            options["port"] = setting.ports.gcs
            options["include-dashboard"] = "true"
            options["dashboard-host"] = setting.dashboard_host
            options["dashboard-port"] = setting.ports.dashboard
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += [] if head else ["--head", "--disable-usage-stats"]
        say("ray start " + " ".join(flags))
        order = {
            "flags": flags,
            "address": address,
            "temp_dir": str(self._temp_dir),
            "dashboard_home": str(setting.short / "dashboard-home"),
            "report": str(self._report),
            "gcs_report": str(self._gcs_report),
        }
        assert self._starter and self._starter.popen and self._starter.popen.stdin
        with suppress(BrokenPipeError), self._starter.popen.stdin as pipe:  # `check` says why
            pipe.write(json.dumps(order).encode())
        self.facts = {
            "name": setting.name,
            "address": address,
            "prefix": setting.staged_at,
            "temp_dir": str(self._temp_dir),
            **share,
        }
        self.log_copy.start()

    def is_up(self) -> bool:
        if not self._vital and self._starter and self._starter.code == 0:
            for name in ("gcs_server", "raylet") if self._setting.is_head else ("raylet",):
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
            said = tail(self._setting.folder / "log")
            raise Failure(f"Ray did not start (code {self._starter.code})\n{said}")
        for name, child in self._vital.items():
            if child.code is not None:
                how = f"signal {child.code - 128}" if child.code > 128 else f"code {child.code}"
                raise Lost(
                    f"the node was lost: Ray's {name} ended with {how}\n{self._last_words(name)}"
                )

    def _last_words(self, name: str) -> str:
        return tail(self._logs / f"{name}.err", 6) or tail(self._logs / f"{name}.out", 3)
