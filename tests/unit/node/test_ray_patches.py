"""Each patch of Ray's internals gives way when a stand-in for Ray lacks what it replaces."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from launcher.node.protocol.files import load
from launcher.staging.node_bundle import agent

SERVICES = "ray._private.services"
NODE = "ray._private.node.Node"
DRIVER = """
import logging, ray
from types import SimpleNamespace as Names
from launcher.api import ray_driver

logging.basicConfig()
ray_driver._use_token(Names(plan=Names(auth=True), secrets=lambda: Names(token="secret")))
with ray_driver._pinned_address(Names(address="127.0.0.1")):
    ray.record(address=ray.own_address())
ray.record(afterwards=ray.own_address())
"""


class StandIn:
    """Runs the agent's programs on the stand-in, and keeps their log."""

    def __init__(self, folder):
        self.folder = folder
        self.agent = folder / "agent.pyz"
        self.agent.write_bytes(agent())
        (folder / "ray").mkdir()
        shutil.copy(Path(__file__).with_name("ray_stand_in.py"), folder / "ray/__init__.py")
        program = folder / "bin/ray"
        program.parent.mkdir()
        program.write_text(f"#!{sys.executable}\nimport ray, sys\nray.start(sys.argv[1:])\n")
        program.chmod(0o755)
        # The agent looks for the `ray` program beside its Python, which must not find a real one.
        self.python = folder / "bin/python"
        self.python.symlink_to(sys.executable)

    @contextmanager
    def process(self, argv, lacks, stdout):
        env = {
            **os.environ,
            "LACKS": lacks,
            "PYTHONPATH": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": "127.0.0.1:1",
        }
        streams = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            argv, cwd=self.folder, env=env, text=True, start_new_session=True, **streams
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):  # the spares that the stand-in did not use
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, *argv, lacks, stdin="", code=0):
        """Returns the facts that the stand-in recorded."""
        with (self.folder / "log").open("a") as log, self.process(argv, lacks, log) as process:
            process.communicate(stdin, timeout=60)
        self.log = (self.folder / "log").read_text()
        assert process.returncode == code, self.log
        assert "Traceback" not in self.log
        lines = [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]
        return {name: value for line in lines for name, value in line.items()}

    def query(self, *words, **options):
        return self.run(self.python, self.agent, *words, **options)

    def start(self, lacks="", version="2.61.0", **options):
        (self.folder / f"ray-{version}.dist-info").mkdir()
        temp_dir = str(self.folder / "temp")
        request = {
            "flags": ["--head", "--port=0", "--dashboard-port=0", f"--temp-dir={temp_dir}"],
            "address": "127.0.0.1",
            "temp_dir": temp_dir,
            "dashboard_home": str(self.folder / "home"),
            "has_amd_gpus": False,
            "variables": {},
            "report": "started.json",
            "gcs_report": "gcs.json",
        }
        stdin = json.dumps(request)
        facts = self.query("ray-start", "head", ".", lacks=lacks, stdin=stdin, **options)
        started = load(self.folder / "started.json") or {}
        return {**facts, **started, "gcs": load(self.folder / "gcs.json")}


@pytest.fixture
def ray(tmp_path):
    return StandIn(tmp_path)


def test_every_patch_applies_when_nothing_is_missing(ray):
    assert ray.start() == {
        "notices": [],
        "forked": True,
        "flags": {
            "start": "",
            "--head": "",
            "--port": "0",
            "--dashboard-port": "0",
            "--temp-dir": str(ray.folder / "temp"),
        },
        "parameters": {"ray_client_server_port": None, "temp_dir": str(ray.folder / "temp")},
        "address": "127.0.0.1",
        "dashboard_home": str(ray.folder / "home"),
        "dashboard": "127.0.0.1:2",
        "node_id": "ab12",
        "gcs": "127.0.0.1:1",
    }
    assert ray.log.index("forked") < ray.log.index("dashboard_home")
    assert "lacks" not in ray.log


def test_the_sockets_of_an_earlier_start_are_replaced(ray):
    for name in ("das", "run"):
        (ray.folder / name).touch()
    assert ray.start(lacks="raylet_flags")["node_id"] == "ab12"
    assert (ray.folder / "das").is_socket()


def test_a_ray_newer_than_the_tested_ones_is_not_forked(ray):
    assert ray.start(version="99.0")["forked"] is False


@pytest.mark.parametrize(
    "name",
    [
        f"{SERVICES}.ConsolePopen",
        f"{SERVICES}.get_node_ip_address",
        f"{SERVICES}.start_api_server",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray.dashboard.utils.get_all_modules",
        "ray.dashboard.utils.DashboardAgentModule",
    ],
)
def test_only_the_patch_of_a_missing_name_is_left_out(ray, name):
    facts = ray.start(lacks=name)
    assert f"this Ray lacks {name}, so" in ray.log
    assert (facts["gcs"], facts["node_id"]) == ("127.0.0.1:1", "ab12")
    assert facts["forked"] == ("ConsolePopen" not in name)
    assert (facts["address"] == "127.0.0.1") == ("get_node_ip_address" not in name)
    assert (facts["dashboard_home"] == str(ray.folder / "home")) == ("start_api" not in name)


@pytest.mark.parametrize(
    "name",
    [
        f"{NODE}.start_api_server",
        f"{NODE}.start_ray_processes",
        f"{NODE}.get_logs_dir_path",
        f"{NODE}.gcs_address",
        f"{NODE}.node_id",
        "ray._private.node",
        "ray.scripts",
    ],
)
def test_the_gcs_and_the_node_are_found_without_rays_help(ray, name):
    facts = ray.start(lacks=name)
    assert f"this Ray lacks {name}" in ray.log
    assert facts["flags"]["--port"] != "0"
    assert facts["gcs"] == f"127.0.0.1:{facts['flags']['--port']}"
    assert facts["node_id"] == "ab12"


@pytest.mark.parametrize("name", [f"{SERVICES}.get_webui_url_from_internal_kv", SERVICES])
def test_the_dashboard_is_found_without_rays_help(ray, name):
    facts = ray.start(lacks=name)
    assert "so launcher chooses the dashboard's port" in ray.log
    assert facts["flags"]["--dashboard-port"] != "0"
    assert facts["dashboard"] == f"127.0.0.1:{facts['flags']['--dashboard-port']}"


def test_without_the_hook_the_client_server_gets_a_free_port(ray):
    facts = ray.start(lacks="ray._private.ray_constants.RAY_START_HOOK")
    assert "so the head runs a Ray Client server" in ray.log
    assert int(facts["flags"]["--ray-client-server-port"]) > 0


def test_a_missing_parameter_is_not_set(ray):
    assert ray.start(lacks="ray.parameters.temp_dir")["parameters"] == {
        "ray_client_server_port": None
    }
    assert "lacks the start parameter temp_dir" in ray.log


def test_a_raylet_without_the_agents_flags_still_starts(ray):
    assert ray.start(lacks="raylet_flags")["node_id"] == "ab12"
    assert ray.log.count("so that agent is not forked") == 2


def test_a_ray_without_tokens_is_still_refused(ray):
    assert "flags" not in ray.start(lacks="ray._private.authentication", code=1)
    assert "no token authentication" in ray.log


@pytest.mark.parametrize(
    "name",
    [
        "",
        f"{SERVICES}.get_node_ip_address",
        "ray.util.client.server.proxier.ProxyManager._get_unused_port",
    ],
)
def test_the_client_server_starts_without_either_patch(ray, name):
    facts = ray.query("client-server", "7", lacks=name)
    assert facts["argv"][:3] == ["--address=127.0.0.1:1", "--host=127.0.0.1", "--port=7"]
    assert (f"lacks {name}" in ray.log) == bool(name)
    assert (facts["address"] == "its own") == name.endswith("address")
    assert (facts["port"] == 23000) == name.endswith("port")


def test_a_cluster_whose_activity_cannot_be_read_is_not_reported_idle(ray):
    ray.query("activity", "unused", "activity.json", lacks="ray._raylet.GcsClient", code=1)
    assert "so the cluster never counts as idle" in ray.log
    assert not (ray.folder / "activity.json").exists()


@pytest.mark.parametrize(
    ("node_id", "name", "cause"),
    [
        ("", "", "did not tell the node's ID"),
        ("ab12", "ray._raylet.GcsClient", "lacks ray._raylet.GcsClient"),
        ("ab12", "", "lacks GcsClient.drain_node"),
    ],
)
def test_a_node_that_cannot_be_drained_says_so(ray, node_id, name, cause):
    argv = [ray.python, ray.agent, "drain", node_id, "holds.json"]
    with ray.process(argv, name, subprocess.PIPE) as process:
        assert f"{cause}, so this node takes work until" in process.stdout.readline()


@pytest.mark.parametrize(
    "name",
    [
        "",
        f"{SERVICES}.get_node_ip_address",
        "ray._raylet.AuthenticationTokenLoader",
        "ray._raylet.Config",
    ],
)
def test_a_driver_goes_on_without_its_patches(ray, name):
    facts = ray.run(sys.executable, "-c", DRIVER, lacks=name)
    assert (f"lacks {name}" in ray.log) == bool(name)
    assert facts.get("token") == (None if "_raylet" in name else "secret")
    assert facts["address"] == ("its own" if name.endswith("address") else "127.0.0.1")
    assert facts["afterwards"] == "its own"
