"""Ray's processes on this node."""

from __future__ import annotations

import json
import subprocess
import sys
from contextlib import suppress

from ..host import gpus, network, variables
from ..host.children import Child, Children, is_stopped
from ..host.context import NodeContext
from ..protocol.constants import GROUP_LABEL, RAY_TIMED_OUT_CODE
from ..protocol.errors import NodeError, NodeLostError
from ..protocol.files import load, tail
from ..protocol.log import log
from ..protocol.ray_internals import ray_release
from ..protocol.schema import NodeFacts, RayShare, StartRequest
from .log_copy import LogCopy


def agent_command(*arguments: str) -> list[str]:
    """Returns the command that runs agent.pyz again, with these arguments."""
    return [sys.executable, "-I", sys.argv[0], *arguments]


class RayNode:
    """Starts Ray and watches its daemons.

    `ray start` runs without --block, so the agent adopts the daemons and sees each one exit.
    If Ray gives up on a slow raylet, `check` starts it again. The caller keeps the deadline.
    """

    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context = context
        self._children = children
        # Ray makes this folder writable by everyone, but its parent is private.
        self._temp_dir = context.socket_dir / "ray"
        self._report = context.socket_dir / "started.json"
        self._gcs_report = context.socket_dir / "gcs.json"
        self._logs = self._temp_dir / "session_latest/logs"
        self.log_copy = LogCopy(self._logs, context.ray_logs)
        self._starter: Child | None = None
        self._daemons: dict[str, Child] = {}
        self.address = ""
        self._env: dict[str, str] = {}
        self._preloaded_env: dict[str, str] = {}
        self._share: RayShare  # set by `start`
        self._request: StartRequest  # set by `start`
        self._timeouts = 0

    def preload(self, env: dict[str, str]) -> None:
        """Starts the process that imports Ray and then waits for `start`."""
        role = "head" if self._context.is_head else "worker"
        argv = agent_command("ray-start", role, str(self._context.socket_dir))
        self._env = env
        self._preloaded_env = dict(env)
        self._starter = self._children.spawn(argv, env=env, stdin=subprocess.PIPE)

    def start(self, address: str, head: str | None) -> None:
        """Begins to start Ray on `address`. `head` is the GCS to join, or None on the head."""
        context = self._context
        share = context.ray_share()
        context.spill_dir.mkdir(exist_ok=True)
        options = {
            "node-ip-address": address,
            "node-name": context.name,
            "num-cpus": share["cpus"],
            "num-gpus": share["gpus"],
            "memory": share["heap"],
            "object-store-memory": share["object_store"],
            "plasma-directory": context.store_dir,
            "object-spilling-directory": context.spill_dir,
            "temp-dir": self._temp_dir,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": context.ports.health,
        }
        if not context.ports.health and ray_release() < [2, 55]:
            # Given 0, an older Ray listens on one port and looks for a job's logs on another.
            options["dashboard-agent-listen-port"] = network.free_port()
        options["labels"] = f"{GROUP_LABEL}={context.group}"
        if ray_release() < [2, 47]:
            options["labels"] = json.dumps({GROUP_LABEL: context.group})
        if context.resources["custom"]:
            options["resources"] = json.dumps(context.resources["custom"])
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
        if not head:
            flags += ["--head", "--disable-usage-stats"]
        log("ray start " + " ".join(flags))
        self._add_network_variables(address)
        late_variables = dict(self._env.items() - self._preloaded_env.items())
        is_amd = gpus.is_amd(context.plan["devices_variable"], self._env)
        head_hosts = [head.partition(":")[0]] if head else []
        self._request = {
            "flags": flags,
            "variables": {**late_variables, **variables.proxy_exceptions(self._env, head_hosts)},
            "address": address,
            "temp_dir": str(self._temp_dir),
            "dashboard_home": str(context.socket_dir / "dashboard-home"),
            "has_amd_gpus": is_amd and share["gpus"] > 0,
            "report": str(self._report),
            "gcs_report": str(self._gcs_report),
        }
        self._send_request()
        self._share = share
        self.address = address
        self.log_copy.start()

    def _send_request(self) -> None:
        assert self._starter and self._starter.popen and self._starter.popen.stdin
        with suppress(BrokenPipeError), self._starter.popen.stdin as pipe:  # `check` says why
            pipe.write(json.dumps(self._request).encode())

    def _start_again(self) -> None:
        """Ends what a start that timed out has left, and begins another.

        Raises NodeError if another start would not help.
        """
        if self._context.is_head and self.gcs:  # the workers have been told to join this one
            raise NodeError(f"Ray's GCS stopped answering\n{self._log_tail('gcs_server')}")
        # Ray reports a raylet that crashed as a timeout too. But a raylet also ends itself when
        # one of its agents is slow.
        raylet_log = tail(self._logs / "raylet.out", 100)
        if not self._children.adopted("raylet") and "timed out" not in raylet_log.lower():
            raise NodeError(f"Ray's raylet ended as it started\n{self._log_tail('raylet')}")
        self._children.end_all(grace=1)  # until Ray is up, the agent has no other children
        self._timeouts += 1
        log(f"starting Ray again; the raylet's log ended with:\n{self._log_tail('raylet')}")
        if self._timeouts == 1:
            self._context.notice("Ray timed out on this slow node, and was started again")
        # A worker's next start would find the sockets and the logs of this one.
        self._temp_dir.rename(self._temp_dir.with_name(f"ray-timed-out-{self._timeouts}"))
        self.preload(self._env)
        self._send_request()

    def _add_network_variables(self, address: str) -> None:
        """Adds the variables that depend on the node's address."""
        named = self._context.plan["interface"]
        interface = named or network.interface_of(address)
        for name, value in variables.network_defaults(address, interface, bool(named)).items():
            self._env.setdefault(name, value)
        variables.record_additions(self._env, self._context.secrets["environment"])

    def facts(self, notices: list[str]) -> NodeFacts:
        """Describes this node, once its Ray is up."""
        return {
            "name": self._context.name,
            "address": self.address,
            "prefix": self._context.staged_at,
            "temp_dir": str(self._temp_dir),
            **self._share,
            "notices": [*notices, *load(self._report)["notices"]],
            "group": self._context.group,
            "ray_id": self.node_id,
        }

    def is_up(self) -> bool:
        """Returns whether `ray start` has succeeded, and from then on watches the daemons."""
        if not self._daemons and self._starter and self._starter.code == 0:
            for name in ("gcs_server", "raylet") if self._context.is_head else ("raylet",):
                child = self._children.adopted(name)
                if not child:
                    raise NodeError(f"Ray's {name} ended as it started\n{self._log_tail(name)}")
                self._daemons[name] = child
            self._children.mark_daemons()
        return bool(self._daemons)

    @property
    def object_store(self) -> int:
        """The size of its object store, or 0 before `start`."""
        return self._share["object_store"] if self.address else 0

    @property
    def gcs(self) -> str:
        """The GCS's address, or "". It is known early, so workers can start while the head does."""
        return load(self._gcs_report) or ""

    @property
    def node_id(self) -> str:
        return str(load(self._report)["node_id"])

    def has_ended(self) -> bool:
        return any(child.code is not None for child in self._daemons.values())

    def stopped_daemon(self) -> str:
        """Returns the name of a daemon that a signal has stopped, or ""."""
        return next((name for name, child in self._daemons.items() if is_stopped(child.pid)), "")

    @property
    def dashboard(self) -> str:
        return f"http://{load(self._report)['dashboard']}"

    def check(self) -> None:
        """Raises NodeError if `ray start` failed, and NodeLostError if a daemon has exited.

        A start that has only timed out is begun again instead.
        """
        if self._starter and self._starter.code == RAY_TIMED_OUT_CODE:
            self._start_again()
        elif self._starter and self._starter.code:
            log_tail = tail(self._context.folder / "log")
            raise NodeError(f"Ray did not start (code {self._starter.code})\n{log_tail}")
        for name, child in self._daemons.items():
            if child.code is not None:
                how = f"signal {child.code - 128}" if child.code > 128 else f"code {child.code}"
                raise NodeLostError(
                    f"the node was lost: Ray's {name} ended with {how}\n{self._log_tail(name)}"
                )

    def _log_tail(self, name: str) -> str:
        """Returns the end of a daemon's log, without the stack trace that follows a crash."""
        for suffix, count in (("err", 6), ("out", 3)):
            lines = tail(self._logs / f"{name}.{suffix}", 100).splitlines()
            messages = [line for line in lines if " [0x" not in line]
            if messages:
                return "\n".join(messages[-count:])
        return ""
