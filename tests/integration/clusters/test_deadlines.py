"""Whatever blocks or freezes, the allocation is given back. A suspension is neither."""

import time

import pytest
from helpers import eventually

pytestmark = pytest.mark.stub_ray

WAITS = 'echo begun; until [ -e "$0.go" ]; do sleep .1; done; exit 7'


def waiting(place, name, settings, nodes=1):
    words = place.up_words(
        name, "--", "sh", "-c", WAITS, name, site=place.profile(settings), nodes=nodes
    )
    return place.start(*words), place.await_output(name, "begun")


@pytest.mark.parametrize(
    ("blocker", "phase", "step"),
    [
        ("tee() { sleep 600; }", "staging", "copying and unpacking"),
        (
            'source() { [[ $1 != */bin/activate ]] || sleep 600; builtin source "$@"; }',
            "starting",
            "running the environment's activation scripts",
        ),
    ],
    ids=["staging", "activation"],
)
def test_a_step_that_blocks_fails_at_the_start_timeout(slurm, name, blocker, phase, step):
    site = slurm.profile('start_timeout = "6s"')
    said = slurm.up(name, site=site, env=slurm.on_node(0, blocker), code=125).stderr
    assert f"failed while {phase} on n1\n  after 6 s, this node is still {step}" in said
    slurm.assert_clean()


def test_a_prologue_that_blocks_fails_at_the_start_timeout(place, name):
    site = place.profile('start_timeout = "2s"\nprologue = "sleep 600"')
    said = place.up(name, site=site, code=125).stderr
    assert "after 2 s, the site's modules and prologue have not finished" in said
    eventually(lambda: not place.nodes_held(name))
    place.assert_clean()


@pytest.mark.parametrize(
    ("sign", "cause"),
    [("agent.pyz agent", "its agent is frozen"), ("/src/ray/raylet", "Ray's raylet is frozen")],
    ids=["agent", "raylet"],
)
def test_a_lone_node_that_freezes_is_lost(slurm, name, sign, cause):
    client, status = waiting(slurm, name, 'lost_timeout = "5s"')
    slurm.kill(status["nodes"][0], sign, signal="STOP")
    done = client.finish()
    assert done.returncode == 125
    assert f"failed while running on n1\n  the node was lost: {cause}" in done.stderr
    slurm.assert_clean()


def test_frozen_scripts_are_resumed_and_the_commands_code_is_kept(place, name):
    client, status = waiting(place, name, "")
    place.kill(
        status["nodes"][0],
        "/runtime/job/job.sh",
        "bash " + status["folder"] + "/runtime/node/node.sh",
        signal="STOP",
    )
    place.write(f"{name}.go", "")
    assert client.finish().returncode == 7
    eventually(lambda: not place.nodes_held(name))
    place.assert_clean()


def test_a_suspension_longer_than_the_lost_timeout_loses_no_node(slurm, name):
    client, status = waiting(slurm, name, 'lost_timeout = "6s"', nodes=2)
    slurm.as_root("login", "scontrol", "suspend", status["job"])
    time.sleep(14)  # the fault itself: Slurm takes two seconds, and a worker waits for nine
    slurm.as_root("login", "scontrol", "resume", status["job"])
    assert slurm.launcher("exec", name, "--", "echo", "alive").stdout == "alive\n"
    slurm.write(f"{name}.go", "")
    assert client.finish().returncode == 7
