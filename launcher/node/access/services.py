"""The head's servers that start when a client first asks for them: Ray Client's, and JupyterLab."""

from __future__ import annotations

import importlib.util
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..host import network
from ..host.children import TICK, Child, Children
from ..host.context import NodeContext
from ..protocol.constants import LOOPBACK
from ..protocol.errors import NodeError
from ..protocol.files import publish, tail
from ..ray.ray_node import agent_command

_START_SECONDS = 120


class Service:
    """A server on the loopback address. If it has ended, the next client starts it again."""

    def __init__(self, context: NodeContext, children: Children) -> None:
        self._context = context
        self._children = children
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._port = 0
        self._log = context.folder / "log"

    def port(self, env: dict[str, str]) -> int:
        """Returns the server's port, after starting it if need be. Raises NodeError."""
        with self._lock:
            if not self._child or self._child.code is not None:
                self._port = network.free_port()
                self._child = self._spawn(env)
                self._await_port(self._child)
            return self._port

    def _spawn(self, env: dict[str, str]) -> Child:
        raise NotImplementedError

    def _await_port(self, child: Child) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while child.code is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((LOOPBACK, self._port)):
                return
            time.sleep(TICK)
        self._children.end_group(child, grace=0)
        raise NodeError(tail(self._log, 8))


class ClientServer(Service):
    def _spawn(self, env: dict[str, str]) -> Child:
        argv = agent_command("client-server", str(self._port))
        # It forks a server for each client, and gRPC's fork handlers crash that at times.
        return self._children.spawn(argv, env={"GRPC_ENABLE_FORK_SUPPORT": "0", **env})


class Jupyter(Service):
    """Its settings and its log hold its token, so they stay in the node's private folder."""

    def __init__(self, context: NodeContext, children: Children) -> None:
        super().__init__(context, children)
        self.token = os.urandom(24).hex()
        self._log = context.temp_dir / "jupyter.log"

    @property
    def is_installed(self) -> bool:
        is_added = (self._context.hooks.folder / "jupyterlab").exists()
        return is_added or bool(importlib.util.find_spec("jupyterlab"))

    def _spawn(self, env: dict[str, str]) -> Child:
        file = jupyter_settings_file(self._context)
        publish(file, self._settings())
        env = {
            **env,
            "JUPYTER_RUNTIME_DIR": str(self._context.socket_dir / "jupyter"),
            "JUPYTER_PREFER_ENV_PATH": "1",  # a kernel in the home would be another Python
        }
        added = self._context.hooks.folder  # the packages that came after the environment
        for name, part in (("JUPYTER_PATH", "share"), ("JUPYTER_CONFIG_PATH", "etc")):
            env[name] = ":".join(filter(None, [env.get(name), f"{added}/{part}/jupyter"]))
        if (added / "jupyterlab").exists():
            env["JUPYTERLAB_DIR"] = f"{added}/share/jupyter/lab"
        # This file takes the place of the user's own, which may turn the token off.
        argv = [sys.executable, "-m", "jupyterlab", f"--config={file}"]
        with self._log.open("wb") as log:
            return self._children.spawn(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _settings(self) -> dict[str, dict[str, object]]:
        return {
            "IdentityProvider": {"token": self.token},
            # Over TCP, the node's other users could read a kernel's output.
            "KernelManager": {"transport": "ipc"},
            "ServerApp": {
                "ip": LOOPBACK,
                "port": self._port,
                "port_retries": 0,
                "base_url": "/",
                "root_dir": self._context.plan["workdir"],
                "open_browser": False,
                "allow_root": True,
            },
            # Each of these would call out to the internet.
            "LabApp": {
                "news_url": None,
                "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
                "extension_manager": "readonly",
            },
        }


def jupyter_settings_file(context: NodeContext) -> Path:
    return context.temp_dir / "jupyter.json"
