"""Copied to ray/__init__.py, this has every private name that the agent uses, but for $LACKS.

It starts no server. It prints what it was asked, each fact as a line of JSON.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace as Names

NODE_ID = "ab12"
flags = {}


def record(**facts):
    os.write(1, f"{json.dumps(facts)}\n".encode())


def start_dashboard():
    record(dashboard_home=os.environ["HOME"])


def start_daemons():
    logs = Path(flags["--temp-dir"], "session_latest/logs")
    logs.mkdir(parents=True)
    script = logs / "log_monitor.py"
    script.write_text("import json, sys; print(json.dumps({'forked': 'ray' in sys.modules}))")
    (logs / "raylet").symlink_to("/bin/true")
    popen = getattr(services, "ConsolePopen", subprocess.Popen)
    popen([sys.executable, str(script)], env=dict(os.environ)).wait()
    if "raylet_flags" in lacks:
        popen([str(logs / "raylet")], env=dict(os.environ)).wait()
    (logs / "raylet.out").write_text(f"Raylet of id, {NODE_ID} started.\n")


class Node:
    gcs_address = "127.0.0.1:1"
    node_id = NODE_ID

    def get_logs_dir_path(self):
        return Path(flags["--temp-dir"], "session_latest/logs")

    def start_api_server(self):
        getattr(services, "start_api_server", start_dashboard)()

    def start_ray_processes(self):
        start_daemons()


def start(words, *_, **__):
    flags.update(word.partition("=")[::2] for word in words)
    if hasattr(constants, "RAY_START_HOOK") and "RAY_START_HOOK" in os.environ:
        module, _, name = os.environ["RAY_START_HOOK"].rpartition(".")
        getattr(import_module(module), name)(parameters, True)
    node = Node()
    getattr(node, "start_api_server", start_dashboard)()
    getattr(node, "start_ray_processes", start_daemons)()
    record(flags=flags, parameters=vars(parameters), address=own_address())


def own_address():
    return getattr(services, "get_node_ip_address", lambda: "its own")()


def serve_clients():
    choose_port = getattr(proxy_manager, "_get_unused_port", lambda: 23000)
    record(argv=sys.argv[1:], address=own_address(), port=choose_port())


class GcsClient:
    """As in Ray, its methods cannot be found on the class."""

    def __init__(self, address):
        self._inner = InnerGcsClient()

    def __getattr__(self, name):
        return getattr(self._inner, name)


class InnerGcsClient:
    def get_all_node_info(self, timeout):
        head = Names(
            is_head_node=True,
            node_manager_address="127.0.0.1",
            runtime_env_agent_port=3,
            node_id=bytes.fromhex(NODE_ID),
        )
        return {NODE_ID: head}


class AuthenticationTokenLoader:
    @classmethod
    def instance(cls):
        return cls()

    def reset_cache(self):
        record(token=os.environ["RAY_AUTH_TOKEN"])


parameters = Names(ray_client_server_port=10001, temp_dir="the head's")
constants = Names(ENABLE_RAY_CLUSTER=False, RAY_START_HOOK="RAY_START_HOOK")
services = Names(
    ConsolePopen=subprocess.Popen,
    get_node_ip_address=lambda: "its own",
    get_webui_url_from_internal_kv=lambda: "127.0.0.1:2",
    start_api_server=start_dashboard,
)
proxy_manager = Names(_get_unused_port=lambda: 23000)
_private = Names(
    authentication=Names(),
    node=Names(Node=Node),
    ray_constants=constants,
    services=services,
)
_raylet = Names(
    AuthenticationTokenLoader=AuthenticationTokenLoader,
    Config=Names(initialize=str),
    GcsClient=GcsClient,
)
dashboard = Names(utils=Names(get_all_modules=str, DashboardAgentModule=object))
scripts = Names(scripts=Names(cli=Names(main=start)))
proxier = Names(ProxyManager=proxy_manager, add_port_to_grpc_server=None)
client_server = Names(server=Names(main=serve_clients), proxier=proxier)
util = Names(client=Names(server=client_server))

lacks = os.environ["LACKS"]
if lacks.startswith("ray."):
    *path, last = lacks.split(".")[1:]
    owner = sys.modules[__name__]
    for part in path:
        owner = getattr(owner, part)
    delattr(owner, last)
