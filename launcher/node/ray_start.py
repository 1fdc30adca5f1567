"""Starts Ray, in a short-lived child of the agent. Only this and ray_queries.py import it."""

from __future__ import annotations

import gc
import json
import logging
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import prefork
from .attempt import publish
from .context import ray_release
from .prefork import Spare

# A later Ray starts its daemons in its own way, until forking them has been tried with it.
_NEWEST_FORKED = [2, 61]
_order: dict[str, Any] = {}


def start() -> None:
    """`ray start`, with what its flags cannot say. Ray loads while the agent waits for the head."""
    gc.disable()  # importing makes much that lasts, and no garbage to speak of
    from ray._private import node, ray_constants, services

    is_head, folder = sys.argv[1] == "head", Path(sys.argv[2])
    if ray_release() <= _NEWEST_FORKED and not os.environ.get("LAUNCHER_PLAIN_START"):
        _start_daemons_from(_spares(is_head, folder), services)
    from ray.scripts.scripts import cli

    _collect_again()
    _order.update(json.load(sys.stdin))
    # The client cannot look into every image, and an old Ray would ignore the token in silence.
    if os.environ["RAY_AUTH_MODE"] == "token" and not find_spec("ray._private.authentication"):
        sys.exit("this Ray has no token authentication: use 2.52 or newer, or --no-auth")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Left alone, Ray swaps a loopback address for the one on its route to 8.8.8.8.
    services.get_node_ip_address = lambda address=None: _order["address"]
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.start_api_server = _without_metadata_probes(services.start_api_server)
    started = _with_dashboard_last(node.Node)
    os.environ["RAY_START_HOOK"] = f"{__name__}.adjust"
    cli.main(["start", *_order["flags"]], "ray", standalone_mode=False)
    dashboard = services.get_webui_url_from_internal_kv()
    publish(Path(_order["report"]), {"dashboard": dashboard, "node_id": started[0].node_id})


def _collect_again() -> None:
    gc.freeze()  # a collection in a fork would copy every page that it shares
    gc.enable()


def _spares(is_head: bool, folder: Path) -> dict[str, Spare]:
    """By the program that each will be. The small ones come first, before more is imported."""
    small = ["log_monitor.py", *["monitor.py"] * is_head]
    spares = {name: Spare(prefork.run_script, _collect_again) for name in small}
    from ray.dashboard import utils

    logging.disable(logging.INFO)
    utils.get_all_modules(utils.DashboardAgentModule)
    logging.disable(logging.NOTSET)
    _collect_again()
    spares["raylet"] = prefork.raylet_with_agents(folder)
    if is_head:
        spares["dashboard.py"] = Spare(prefork.run_dashboard)
    return spares


def _start_daemons_from(spares: dict[str, Spare], services: Any) -> None:
    popen = services.ConsolePopen

    def start(argv: list[str], **options: Any) -> Any:
        program = next(word for word in argv if word != sys.executable and word[0] != "-")
        spare = spares.pop(os.path.basename(program), None)
        return spare.start(argv, options) if spare else popen(argv, **options)

    services.ConsolePopen = start


def adjust(parameters: Any, head: bool) -> None:
    del os.environ["RAY_START_HOOK"]  # a task's own `ray start` could not import it
    # No flag turns the Ray Client server off or lets it pick a port, and 10001 would clash.
    parameters.ray_client_server_port = None
    # Older Rays drop --temp-dir on a worker and make the head's path there, which nobody clears.
    parameters.temp_dir = _order["temp_dir"]


def _with_dashboard_last(node: Any) -> list[Any]:
    """Ray waits for its dashboard before anything else begins, and nothing else needs that.

    The list returned comes to hold the node.
    """
    start_dashboard, start_raylet = node.start_api_server, node.start_ray_processes
    started: list[Any] = []
    put_off: list[dict[str, Any]] = []

    def start_both(self: Any) -> None:
        start_raylet(self)
        _await_raylet(Path(self.get_logs_dir_path(), "raylet.out"))
        publish(Path(_order["gcs_report"]), self.gcs_address)
        for options in put_off:
            start_dashboard(self, **options)
        started.append(self)

    node.start_api_server = lambda self, **options: put_off.append(options)
    node.start_ray_processes = start_both
    return started


def _await_raylet(log: Path) -> None:
    """Whoever asks for a node a moment before it has registered sleeps for a second or two."""
    deadline = time.monotonic() + 3  # only a saving of time, so the words need not last
    while time.monotonic() < deadline:
        if log.exists() and b"Raylet of id" in log.read_bytes():
            return
        time.sleep(0.02)


def _without_metadata_probes(start_dashboard: Any) -> Any:
    """The dashboard asks the clouds' metadata services unless ~/ray_bootstrap_config.yaml exists.

    It alone gets a home that has one. The raylet, and so every task, keeps the user's.
    """

    def start_at_home(*arguments: Any, **options: Any) -> Any:
        home = Path(_order["dashboard_home"])
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        real = os.path.expanduser("~")
        os.environ["HOME"] = str(home)
        try:
            return start_dashboard(*arguments, **options)
        finally:
            os.environ["HOME"] = real

    return start_at_home
