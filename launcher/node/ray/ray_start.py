"""Runs `ray start` in a short-lived child of the agent, with patches for what no flag can say.

Each patch is left out, with a line in the node's log, if this Ray lacks what it would replace.
"""

from __future__ import annotations

import gc
import json
import logging
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..host import gpus
from ..host.network import free_port
from ..protocol import ray_internals
from ..protocol.constants import RAY_TIMED_OUT_CODE
from ..protocol.files import publish
from ..protocol.log import log
from ..protocol.schema import StartRequest
from . import prefork
from .prefork import Spare

# Later releases start their daemons themselves, until forking has been tested with them.
_NEWEST_FORKED = [2, 61]
# Ray gives its raylet 30 seconds to register, and no setting changes that. When they pass, it
# raises an exception with this text.
_TIMED_OUT_TEXT = "The current node timed out during startup"

_CLI = "ray.scripts.scripts.cli"
_NODE = "ray._private.node.Node"
_POPEN = "ray._private.services.ConsolePopen"
_START_DASHBOARD = "ray._private.services.start_api_server"
_DASHBOARD_ADDRESS = "ray._private.services.get_webui_url_from_internal_kv"
_MULTI_NODE = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
_START_HOOK = "ray._private.ray_constants.RAY_START_HOOK"
_AUTHENTICATION = "ray._private.authentication"
_ACCELERATORS = "ray._private.accelerators.get_accelerator_manager_for_resource"
_IMPORT_MODULES = "ray.dashboard.utils.get_all_modules"
_AGENT_MODULE = "ray.dashboard.utils.DashboardAgentModule"
_NODE_MEMBERS = (
    "start_api_server",
    "start_ray_processes",
    "get_logs_dir_path",
    "gcs_address",
    "node_id",
)


# Ray imports `start_hook` by its name, so the hook cannot be a closure.
_hook_settings: dict[str, str] = {}


def start() -> None:
    """Imports Ray while the agent waits for the head, then reads the request and starts Ray.

    The arguments are "head" or "worker", and the node's folder for sockets.
    """
    gc.disable()  # importing creates many lasting objects and almost no garbage
    spares = _fork_spares(is_head=sys.argv[1] == "head", folder=Path(sys.argv[2]))
    has_cli = ray_internals.require(_CLI, otherwise="the `ray` program starts it, unpatched")
    _resume_collection()
    request: StartRequest = json.load(sys.stdin)
    os.environ.update(request["variables"])
    # The client cannot inspect every image, and an old Ray would silently ignore the token.
    if os.environ["RAY_AUTH_MODE"] == "token" and not ray_internals.exists(_AUTHENTICATION):
        sys.exit("this Ray has no token authentication: use 2.52 or newer, or --no-auth")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if has_cli:
        _start_patched(request)
    else:
        _start_unpatched(request)
    if spares:
        log(f"this Ray did not use the forked {', '.join(spares)}")


def _start_patched(request: StartRequest) -> None:
    flags = request["flags"]
    ray_internals.pin_address(request["address"])
    if ray_internals.require(_MULTI_NODE, otherwise="it may refuse a second node on one host"):
        ray_internals.replace(_MULTI_NODE, True)
    _prevent_metadata_probes(Path(request["dashboard_home"]))
    _install_start_hook(request)

    started: list[Any] = []
    members = [f"{_NODE}.{member}" for member in _NODE_MEMBERS]
    if ray_internals.require(*members, otherwise="it starts its daemons in its own order"):
        started = _start_dashboard_last(Path(request["gcs_report"]))
    else:
        _choose_port(flags, "--port")
    tells_dashboard = ray_internals.require(
        _DASHBOARD_ADDRESS, otherwise="launcher chooses the dashboard's port"
    )
    if not tells_dashboard:
        _choose_port(flags, "--dashboard-port")

    try:
        ray_internals.get(_CLI).main(["start", *flags], "ray", standalone_mode=False)
    except Exception as error:
        if _TIMED_OUT_TEXT not in str(error):
            raise
        log(str(error))
        sys.exit(RAY_TIMED_OUT_CODE)

    if started:  # `_start_dashboard_last` has not published it if the raylet was slow
        publish(Path(request["gcs_report"]), started[0].gcs_address)
    dashboard = ray_internals.get(_DASHBOARD_ADDRESS)() if tells_dashboard else None
    _report(request, started[0].node_id if started else None, dashboard)


def _start_unpatched(request: StartRequest) -> None:
    flags = request["flags"]
    _choose_port(flags, "--port")
    _choose_port(flags, "--dashboard-port")
    _move_client_server(flags)
    program = Path(sys.executable).with_name("ray")
    code = subprocess.call([str(program) if program.exists() else "ray", "start", *flags])
    if code:
        sys.exit(code)
    _report(request, node_id=None, dashboard=None)


def _report(request: StartRequest, node_id: str | None, dashboard: str | None) -> None:
    """Publishes what the agent waits for. The flags and the log give what Ray did not tell."""
    flags = dict(flag.partition("=")[::2] for flag in request["flags"])
    if node_id is None:
        node_id = _await_raylet(Path(request["temp_dir"], "session_latest/logs"))
        if "--head" in flags:
            if flags["--port"] == "0":
                sys.exit(f"this Ray did not call {_NODE}.start_ray_processes: try an older one")
            publish(Path(request["gcs_report"]), f"{request['address']}:{flags['--port']}")
    if dashboard is None and "--head" in flags:
        dashboard = f"127.0.0.1:{flags['--dashboard-port']}"
    notices = _gpu_notices() if request["has_amd_gpus"] else []
    report = {"dashboard": dashboard, "node_id": node_id, "notices": notices}
    publish(Path(request["report"]), report)


def _gpu_notices() -> list[str]:
    """Ray takes AMD's GPUs for NVIDIA's if it cannot find them, and says nothing."""
    if not ray_internals.require(_ACCELERATORS, otherwise="its choice of vendor is not checked"):
        return []
    if ray_internals.get(_ACCELERATORS)("GPU").get_visible_accelerator_ids_env_var() == gpus.HIP:
        return []
    return [
        "Ray does not find the AMD GPUs, so every task sees all of them; "
        "it needs the package amdsmi and ROCm's libamd_smi, or before Ray 2.56 its librocm_smi64"
    ]


def _choose_port(flags: list[str], name: str) -> None:
    """Replaces port 0 with a free port, for a Ray that cannot be asked which one it got."""
    if f"{name}=0" in flags:
        flags[flags.index(f"{name}=0")] = f"{name}={free_port()}"


def _move_client_server(flags: list[str]) -> None:
    """Keeps the head's Ray Client server off port 10001, which another cluster may have."""
    if "--head" in flags:
        flags.append(f"--ray-client-server-port={free_port()}")


def _resume_collection() -> None:
    gc.freeze()  # a collection in a fork would copy every page that it shares
    gc.enable()


def _fork_spares(is_head: bool, folder: Path) -> dict[str, Spare]:
    """Forks a spare for each Python daemon, and makes Ray use them.

    Returns the spares by program name; each is removed as Ray uses it. There are none if this Ray
    is not to be forked.
    """
    if ray_internals.ray_release() > _NEWEST_FORKED or os.environ.get("LAUNCHER_PLAIN_START"):
        return {}
    if not ray_internals.require(_POPEN, otherwise="its daemons are not forked"):
        return {}
    ray_internals.exists(_NODE)  # looking it up imports what every daemon needs
    # The small daemons are forked first, before more is imported.
    small = ["log_monitor.py", "monitor.py"] if is_head else ["log_monitor.py"]
    spares = {name: Spare(prefork.run_script, _resume_collection) for name in small}
    otherwise = "its agents import their own modules"
    if ray_internals.require(_IMPORT_MODULES, _AGENT_MODULE, otherwise=otherwise):
        logging.disable(logging.INFO)
        ray_internals.get(_IMPORT_MODULES)(ray_internals.get(_AGENT_MODULE))
        logging.disable(logging.NOTSET)
    _resume_collection()
    spares["raylet"] = prefork.raylet_with_agents(folder)
    if is_head:
        spares["dashboard.py"] = Spare(prefork.run_dashboard)
    _start_daemons_from(spares)
    return spares


def _start_daemons_from(spares: dict[str, Spare]) -> None:
    popen = ray_internals.get(_POPEN)

    def start_daemon(argv: list[str], **options: Any) -> Any:
        program = next(word for word in argv if word != sys.executable and word[0] != "-")
        spare = spares.pop(os.path.basename(program), None)
        return spare.start(argv, options) if spare else popen(argv, **options)

    ray_internals.replace(_POPEN, start_daemon)


def _install_start_hook(request: StartRequest) -> None:
    _hook_settings["temp_dir"] = request["temp_dir"]
    os.environ["RAY_START_HOOK"] = f"{__name__}.{start_hook.__name__}"
    if not ray_internals.require(_START_HOOK, otherwise="the head runs a Ray Client server"):
        _move_client_server(request["flags"])


def start_hook(parameters: Any, head: bool) -> None:
    """Changes the parameters of `ray start` after Ray has parsed its flags."""
    del os.environ["RAY_START_HOOK"]  # a task's own `ray start` could not import this module
    changes = {
        # No flag turns the Ray Client server off or lets it pick a port, and 10001 would clash.
        "ray_client_server_port": None,
        # Older Rays ignore --temp-dir on a worker and create the head's path, which nobody clears.
        "temp_dir": _hook_settings["temp_dir"],
    }
    for name, value in changes.items():
        if hasattr(parameters, name):
            setattr(parameters, name, value)
        else:
            log(f"this Ray lacks the start parameter {name}, so it is left as it is")


def _start_dashboard_last(gcs_report: Path) -> list[Any]:
    """Makes Ray start the raylet and publish the GCS's address before it starts the dashboard.

    Ray would wait for the dashboard first, although nothing else needs it. Returns a list that
    holds Ray's Node once it has started.
    """
    node_class = ray_internals.get(_NODE)
    start_dashboard = node_class.start_api_server
    start_raylet = node_class.start_ray_processes
    started: list[Any] = []
    postponed: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def postpone_dashboard(node: Any, *arguments: Any, **options: Any) -> None:
        postponed.append((arguments, options))

    def start_both(node: Any, *arguments: Any, **options: Any) -> None:
        start_raylet(node, *arguments, **options)
        # Until the raylet has registered, Ray may be started again, with another GCS.
        if _await_raylet(Path(node.get_logs_dir_path())):
            publish(gcs_report, node.gcs_address)
        for its_arguments, its_options in postponed:
            start_dashboard(node, *its_arguments, **its_options)
        started.append(node)

    node_class.start_api_server = postpone_dashboard
    node_class.start_ray_processes = start_both
    return started


def _await_raylet(logs: Path) -> str:
    """Waits until the raylet has logged its ID, and returns that, or "" after three seconds.

    Ray sleeps for a second or two whenever it asks for a node that has not registered yet. The wait
    is short because a release may reword the line.
    """
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            found = re.search(rb"Raylet of id\W*(\w+)\s", (logs / "raylet.out").read_bytes())
            if found:
                return found[1].decode()
        time.sleep(0.02)
    return ""


def _prevent_metadata_probes(home: Path) -> None:
    """Starts the dashboard with `home` as its home folder. Tasks keep the user's.

    The dashboard calls the clouds' metadata services unless ~/ray_bootstrap_config.yaml exists.
    """
    otherwise = "its dashboard may call the clouds' metadata services"
    if not ray_internals.require(_START_DASHBOARD, otherwise=otherwise):
        return
    start_dashboard = ray_internals.get(_START_DASHBOARD)

    def start_in_own_home(*arguments: Any, **options: Any) -> Any:
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        users_home = os.path.expanduser("~")
        os.environ["HOME"] = str(home)
        try:
            return start_dashboard(*arguments, **options)
        finally:
            os.environ["HOME"] = users_home

    ray_internals.replace(_START_DASHBOARD, start_in_own_home)
