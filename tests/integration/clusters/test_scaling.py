"""Scaling on batch sites, beyond the API suite, and clusters that nobody uses any more."""

import json

import pytest
from api_suite import Session
from helpers import eventually


@pytest.mark.stub_ray
def test_first_nodes_are_given_back_and_added_ones_fail_nothing(place, name):
    site = place.profile('[pbs]\nplace = "scatter:excl"')
    no_folder = f"[ ! -e {place.work}/{name}.broken ] || {{ ramdisk=; mktemp() {{ return 1; }}; }}"
    place.up(name, site=site, nodes=2, env=place.on_node(0, no_folder))
    assert "Draining n2" in place.launcher("scale", name, "--nodes", 1).stderr
    assert place.nodes_held(name) == 1

    place.launcher("scale", name, "--nodes", 2)
    added = place.status(name)["nodes"][1]
    assert "ray start --" in place.launcher("logs", name, "--node", added["name"]).stdout
    place.kill(added, "/ray/core/src/ray/raylet")
    status = eventually(lambda: len((found := place.status(name))["events"]) == 2 and found)
    assert (status["state"], len(status["nodes"])) == ("running", 1)
    assert status["events"][1] == f"{added['name']} was lost: Ray's raylet ended with signal 9"

    place.write(f"{name}.broken", "")
    done = place.launcher("scale", name, "--nodes", 2, code=125)
    assert f"{name} goes on with 1 node, not 2" in done.stderr
    assert "did not join: no folder on this node" in done.stderr
    place.launcher("down", name)
    eventually(lambda: not place.nodes_held(name))
    place.assert_clean()


@pytest.mark.extended
def test_a_task_on_an_added_node_has_the_clusters_variables(place, name):
    site = place.profile('[pbs]\nplace = "scatter:excl"')
    place.up(name, "--setenv", "GIVEN=yes", site=site, env={"INHERITED": "yes"})
    place.launcher("scale", name, "--nodes", 2)
    added = place.status(name)["nodes"][1]
    seen = json.loads(place.launcher("exec", name, "--", "python", "jobs/report.py").stdout)
    assert (
        seen["nodes"][added["name"]]["env"].items() >= {"GIVEN": "yes", "INHERITED": "yes"}.items()
    )


def test_idle_timeout_spares_busy_clusters_and_ends_queued_additions(slurm, driver_python, name):
    assert "It ends once idle for 8s" in slurm.up(name, "--idle-timeout", "8s").stderr
    keeper = slurm.start(
        "exec", name, "--", "sh", "-c", f"until [ -e {name}.go ]; do sleep .2; done"
    )
    with slurm.holding_jobs():
        slurm.launcher("scale", name, "--nodes", 3, "--detach")
        slurm.launcher("scale", name, "--nodes", 2, "--detach")
        assert (slurm.status(name)["pending"], slurm.nodes_held(name)) == (1, 2)
        slurm.run("scancel", "--state=PENDING")
        assert slurm.status(name)["events"] == [
            "the added nodes will not come: the job ended before any node started (cancelled)"
        ]
        slurm.launcher("scale", name, "--nodes", 2, "--detach")
        with Session(slurm, driver_python) as user:
            user(f"import ray, time\ncluster = launcher.get({name!r})\ncluster.connect()\n0")
            # A task, and then a call of an actor that holds no resources, each outlast the timeout.
            user("nap = lambda *_: time.sleep(12) or 'done'\ntask = ray.remote(nap).remote()\n0")
            slurm.write(f"{name}.go", "")
            assert user("ray.get(task)") == "done"
            user("class Sleeper: nap = nap\nactor = ray.remote(Sleeper).remote()\n0")
            assert user("ray.get(actor.nap.remote())") == "done"
            eventually(lambda: not slurm.nodes_held(name))  # with no client to withdraw the job
    assert keeper.finish().returncode == 0
    assert slurm.status(name)["ending"]["message"] == "was idle for 8s"
    assert slurm.launcher("wait", name).returncode == 0
    slurm.assert_clean()


def test_a_call_that_is_hidden_behind_many_others_is_not_idleness(local, driver_python, name):
    """Ray lists 10,000 tasks at most. The limit is lowered here, so that fewer calls will do."""
    lowered = ["--setenv", "RAY_MAX_LIMIT_FROM_DATA_SOURCE=20"]
    local.up(name, "--idle-timeout", "5s", *lowered, "--detach")
    keeper = local.start(
        "exec", name, "--", "sh", "-c", f"until [ -e {name}.go ]; do sleep .2; done"
    )
    with Session(local, driver_python) as user:
        user(f"import ray, time\nlauncher.get({name!r}).connect()\n0")
        user("class Sleeper: nap = lambda _, seconds: time.sleep(seconds) or 'done'\n0")
        user("slow, quick = (ray.remote(Sleeper).remote() for _ in 'ab')\n0")
        naps = "ray.get([quick.nap.remote(0) for _ in range(200)])"
        user(f"{naps}\ncall = slow.nap.remote(12)\n{naps}\n0")
        local.write(f"{name}.go", "")
        assert user("ray.get(call)") == "done"
        assert "Ray cannot list all of its tasks" in local.launcher("logs", name).stdout
    assert keeper.finish().returncode == 0


def test_a_sleeping_owners_lease_ends_no_running_command(local, name):
    script = f"import launcher, time\nlauncher.up(site='local', name='{name}', lease='2s', cpus=1)"
    owner = local.background("python", "-c", f"{script}\ntime.sleep(600)")
    eventually(lambda: local.status(name)["state"] == "running")
    waits = f"echo begun; until [ -e {name}.go ]; do sleep .1; done; sleep 10"
    command = local.start("exec", name, "--", "sh", "-c", waits)
    assert command.process.stdout.readline() == "begun\n"
    owner.signal("STOP")
    local.write(f"{name}.go", "")
    assert command.finish().returncode == 0
    assert eventually(lambda: local.status(name)["ending"])["cause"] == "lease"
    owner.abandon()


@pytest.mark.stub_ray
def test_two_scales_at_once_add_no_more_than_was_asked_for(slurm, name):
    slurm.up(name)
    both = [slurm.start("scale", name, "--nodes", 2) for _ in range(2)]
    for done in (each.finish() for each in both):
        assert not done.returncode or "at the same time" in done.stderr, done.stderr
    eventually(lambda: len(slurm.status(name)["nodes"]) == 2)
    assert slurm.nodes_held(name) == 2
