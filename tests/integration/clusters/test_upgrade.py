"""Clusters that each release started, in the hands of this code."""

import json
import shutil

import pytest
from helpers import eventually, give_to_user, output_of
from places import also_local
from stubbed import StubDemand

# They need this repository's history, which a shallow clone lacks.
pytestmark = [pytest.mark.extended, pytest.mark.stub_ray]


@also_local
def test_it_is_listed_followed_scaled_and_stopped(place, released, name):
    command = ["sh", "-c", f"echo first; until [ -e {name}.go ]; do sleep .2; done; echo second"]
    command[-1] += "; exec sleep 600"
    site = place.profile('[pbs]\nplace = "scatter:excl"')
    place.run(released, *place.up_words(name, "--detach", "--", *command, site=site))
    place.await_output(name, "first")
    assert name in [status["name"] for status in json.loads(place.launcher("ls", "--json").stdout)]

    follower = place.start("logs", name, "--follow")
    assert follower.process.stdout.readline() == "first\n"
    place.write(f"{name}.go", "")
    assert follower.process.stdout.readline() == "second\n"

    for nodes in (3, 2):
        place.launcher("scale", name, "--nodes", nodes)
        assert len(place.status(name)["nodes"]) == nodes
    assert place.launcher("exec", name, "--", "echo", "inside").stdout == "inside\n"
    on_worker = ["--node", place.status(name)["nodes"][1]["name"], "--", "true"]
    is_first_release = "03d07fc" in str(released)
    done = place.launcher("exec", name, *on_worker, code=125 if is_first_release else 0)
    assert ("without this feature" in done.stderr) == is_first_release
    assert json.loads(place.launcher("usage", name, "--json").stdout)["node_hours"] > 0

    place.launcher("down", name, "--force")
    follower.finish()
    assert place.status(name)["state"] == "stopped"
    eventually(lambda: not place.nodes_held(name))
    place.assert_clean()


def test_its_queued_restarts_and_added_nodes_end_with_it(slurm, released, name):
    """The old job script withdraws them, from what the new client has written."""
    command = ["sh", "-c", f"echo waiting; until [ -e {name}.go ]; do sleep .2; done; exit 7"]
    slurm.run(released, *slurm.up_words(name, "--detach", "--max-restarts", 1, "--", *command))
    slurm.await_output(name, "waiting")
    with slurm.holding_jobs():
        slurm.launcher("scale", name, "--nodes", 2, "--detach")
        assert slurm.nodes_held(name) == 3
        slurm.write(f"{name}.go", "")
        eventually(lambda: not slurm.nodes_held(name))
    slurm.launcher("wait", name, code=7)


@pytest.mark.parametrize("released", ["eb98db7"], indirect=True)
def test_its_groups_and_its_autoscaler_go_on_and_it_restarts(slurm, released, name):
    demand = StubDemand(slurm, name)
    size = "cpus=2,memory=4G"
    words = ["--workers", f"fixed:{size}", "--workers", f"more:max=1,{size},resource.rare=1"]
    words += ["--max-restarts", 1, "--detach", *demand.words]
    command = ["sh", "-c", 'echo "attempt $LAUNCHER_ATTEMPT"; sleep 600']
    slurm.run(released, *slurm.up_words(name, *words, "--", *command))
    slurm.end_walltime(slurm.await_output(name, "attempt 1")["job"])
    eventually(lambda: "attempt 2" in slurm.launcher("logs", name).stdout)

    demand.request({"rare": 1})
    eventually(lambda: len(slurm.status(name)["nodes"]) == 3)
    slurm.launcher("scale", name, "--workers", "fixed", "--nodes", 2)
    groups = [node["group"] for node in slurm.status(name)["nodes"]]
    assert sorted(groups) == ["fixed", "fixed", "head", "more"]
    slurm.launcher("down", name)
    eventually(lambda: not slurm.nodes_held(name))
    slurm.assert_clean()


def test_its_tarball_still_runs(slurm, name, released, warm_cache, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    dist = slurm.work / name
    output_of(released, "build", "ray-cpu", "--output", dist)
    give_to_user(dist)
    words = ["--artifact", dist / "ray-cpu.tar.zst", "--", "python", "examples/pi.py"]
    assert "pi is about 3.1" in slurm.up(name, *words).stdout
    shutil.rmtree(dist)


@pytest.mark.parametrize("released", ["eb98db7"], indirect=True)
def test_it_takes_no_update_says_so_and_runs_a_submitted_folder(slurm, released, name):
    folder = slurm.work / name
    folder.mkdir()
    give_to_user(folder)
    inside = ["env", "--chdir", folder]
    up = slurm.up_words(name, "--snapshot", "--artifact", slurm.artifact)
    slurm.run(*inside, released, *up)
    assert slurm.run(*inside, "launcher", "exec", name, "--", "true").stderr == ""
    slurm.write(f"{name}/new.py", "print('new')")
    assert (
        "new.py has changed since"
        in slurm.run(*inside, "launcher", "exec", name, "--", "true").stderr
    )
    assert "cannot be updated" in slurm.run(*inside, "launcher", "update", name, code=125).stderr
    assert (
        "new\n" in slurm.run(*inside, "launcher", "submit", name, "--", "python", "new.py").stdout
    )
    slurm.launcher("down", name)
