"""A scheduler from another distribution, which launcher finds through its entry point."""

import re
import shutil

import pytest
import uv
from helpers import SYSTEM_PATH, TESTS, give_to_user, output_of

pytestmark = pytest.mark.stub_ray

NAMED_SLURM = """
from launcher_toy import Toy

class Bad(Toy):
    name = "slurm"
"""


@pytest.fixture(scope="module")
def plugin(workspace, installed):
    """The toy, installed into a folder of its own so that no other test's launcher finds it."""
    folder = workspace / "toy"
    install = ["pip", "install", "--python", installed / "venv", "--target", folder]
    output_of(uv.find_uv_bin(), *install, "--link-mode=copy", TESTS / "support/toy_scheduler")
    output_of("chmod", "-R", "a+rX", folder)
    return folder


@pytest.fixture
def toy(local, plugin, name, monkeypatch):
    """The local host with the toy, and a state folder that keeps its clusters from other tests."""
    state = local.work / f"{name}.state"
    state.mkdir()
    give_to_user(state)
    variables = {
        "PATH": f"{plugin}/bin:{local.installed}/venv/bin:{SYSTEM_PATH}",
        "PYTHONPATH": plugin,
        "XDG_STATE_HOME": state,
    }
    plain_argv = local.argv

    def argv(words, host=None, env=None):
        return plain_argv(words, host, variables | (env or {}))

    with monkeypatch.context() as patch:
        patch.setattr(local, "argv", argv)
        patch.setattr(local, "site", "toy")
        yield local
        local.stop_everything()
    shutil.rmtree(state)


def assert_nothing_left(toy):
    toy.assert_clean()
    assert toy.run("toyq", "list").stdout == ""


def test_sites_lists_the_plugins_profile(toy):
    done = toy.launcher("sites")
    assert re.search(r"^toy +toy +A toy queue on this machine$", done.stdout, re.MULTILINE)
    assert done.stderr == ""


def test_a_dry_run_shows_its_header_and_fan_out(toy, name):
    script = toy.up(name, "--time", "10m", "--dry-run", nodes=2).stdout
    assert script.startswith("#!/bin/bash\n#TOYQ --nodes=2\n#TOYQ --seconds=600\n")
    assert "toyq each bash " in script


def test_up_gives_the_commands_output_and_exit_code(toy, name):
    done = toy.up(name, "--", "sh", "-c", "echo hello; exit 3", nodes=2, code=3)
    assert done.stdout == "hello\n"
    nodes = toy.outside(toy.status(name)["folder"]) / "attempts/1/nodes"
    assert sorted(node.name for node in nodes.iterdir()) == ["0", "1"]
    assert_nothing_left(toy)


def test_detach_status_and_down(toy, name):
    toy.up(name, "--detach", nodes=2)
    status = toy.await_state(name, "running")
    assert status["site"] == "toy"
    assert len(status["nodes"]) == 2
    assert toy.run("toyq", "list").stdout.split()[:2] == [status["job"], "started"]
    toy.launcher("down", name)
    assert toy.status(name)["state"] == "stopped"
    assert_nothing_left(toy)


def test_a_cancel_through_the_queue_is_named_and_not_restarted(toy, name):
    toy.up(name, "--detach", "--max-restarts", 1, "--", "sleep", 600)
    toy.run("toyq", "cancel", toy.await_state(name, "running")["job"])
    assert "cancelled through the scheduler" in toy.launcher("wait", name, code=125).stderr
    assert_nothing_left(toy)


def test_a_refused_job_gives_the_queues_own_words(toy, name):
    done = toy.up(name, "--", "true", nodes=5, code=125)
    assert "error: Toy refused the job\n  toyq: the toy box holds only 4 nodes\n" in done.stderr
    assert_nothing_left(toy)


def test_doctor_passes_and_runs_its_probe_through_the_queue(toy):
    assert re.match(r"ok +login ", toy.launcher("doctor", "--site", "toy").stdout)
    report = toy.launcher("doctor", "--site", "toy", "--deep").stdout
    assert re.search(r"^ok +job +job \d+ ran on localhost", report, re.MULTILINE)
    assert_nothing_left(toy)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import missing_library", "No module named 'missing_library'"),
        (NAMED_SLURM, "the name 'slurm' is taken"),
    ],
    ids=["import fails", "name is taken"],
)
def test_a_bad_plugin_gets_a_warning_and_the_other_sites_work(toy, plugin, name, source, reason):
    folder = toy.work / f"{name}.plugin"
    metadata = folder / "bad-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: bad\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[launcher.schedulers]\nbad = bad:Bad\n")
    (folder / "bad.py").write_text(source)
    give_to_user(folder)
    env = {"PYTHONPATH": f"{folder}:{plugin}"}
    for site, directive in (("toy", "#TOYQ "), ("slurm", "#SBATCH ")):
        done = toy.up(name, "--dry-run", site=site, env=env)
        assert done.stderr.count(f"warning: cannot load the scheduler bad:Bad: {reason}\n") == 1
        assert directive in done.stdout


def test_a_cluster_whose_plugin_is_uninstalled_gets_a_clear_message(toy, name):
    toy.up(name, "--detach")
    uninstalled = {"PYTHONPATH": ""}
    message = "the backend 'toy' is not installed\n  try: install its package again\n"
    assert toy.launcher("status", name, env=uninstalled, code=125).stderr == f"error: {message}"
    assert toy.launcher("ls", env=uninstalled).stderr.endswith(f"/{name}/1 is left out: {message}")
    toy.launcher("down", name)  # with the plugin back
    assert_nothing_left(toy)
