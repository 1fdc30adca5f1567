"""Accounts, QOS limits and sacct, with a real slurmdbd."""

import json
import shutil

import pytest
from helpers import eventually
from places import SlurmWithAccounts, doctor
from stubbed import StubDemand

pytestmark = pytest.mark.stub_ray
GROUP = ["--workers", "other:cpus=2,memory=4G"]


@pytest.fixture(scope="module")
def site(workspace, installed, built):
    place = SlurmWithAccounts(workspace / "accounts", installed, built["pack"])
    place.open()
    yield place
    place.close()
    shutil.rmtree(place.folder)


@pytest.fixture(autouse=True)
def _with_an_empty_queue(site):
    yield
    site.stop_everything()
    eventually(lambda: not site.run("squeue", "-h").stdout)


def test_a_job_is_charged_as_asked_and_sacct_tells_of_one_that_slurm_has_forgotten(site, name):
    words = ["--account", "innovation", "--qos", "pair", "--detach", "--", "sleep", 600]
    site.up(name, *words)
    job = site.await_state(name, "running")["job"]
    site.kill(
        {"name": "n1"}, "job.sh", "node.sh", "watch-", "agent.pyz", "slurm_script", signal="STOP"
    )
    site.kill_all_processes()
    eventually(lambda: site.run("squeue", "-j", job, code=None).returncode)
    record = ["sacct", "-nXPj", job, "--format=Account,QOS,State"]
    eventually(lambda: site.run(*record).stdout == "innovation|pair|FAILED\n")
    assert "FAILED" in json.dumps(site.status(name)["ending"])


def test_doctor_holds_a_job_against_its_account_and_its_qos(site):
    usual = doctor(site)
    assert usual["account"].startswith("ok: innovation, your default; you also have research-x")
    wrong = doctor(site, "--account", "physics", code=125)
    assert wrong["account"].endswith("account physics -> --account innovation or research-x")
    assert wrong["header"].startswith("skipped: the account check failed")
    long = doctor(site, "--qos", "debug", "--time", "1h", code=125)
    assert "the QOS debug allows a job 30m, not 1h" in long["header"] + long["policy"]
    wide = doctor(site, "--qos", "pair", "--nodes", 3, code=125)
    assert "the QOS pair allows a job 2 nodes, not 3" in wide["header"] + wide["policy"]


def test_the_policy_is_held_against_the_heads_job_and_each_groups(site):
    words = ["--nodes", 2, "--cpus", 1, "--head-cpus", 2, "--workers", "many:nodes=3,cpus=1"]
    found = doctor(site, "--account", "research-x", *words, code=125)
    limit = "the account research-x allows a job 1 CPU"
    seen = f"the head's job: {limit}, not 2 CPUs; the group many: {limit}, not 3 CPUs"
    assert found["policy"].startswith(f"failed: {seen} -> ")


def test_a_cluster_of_two_jobs_is_refused_where_one_may_run(site, name):
    words = ["--qos", "debug", "--time", "10m", *GROUP]
    refusal = "the QOS debug lets you run 1 job at once, and this cluster needs 2"
    assert refusal in site.up(name, *words, code=125).stderr
    assert not site.run("squeue", "-h").stdout
    assert refusal in doctor(site, *words, code=125)["jobs"]


def test_a_cluster_that_only_its_own_jobs_hold_back_fails(site, name):
    """Nodes are not counted before the queue, since two jobs could share one."""
    own_hosts = site.profile('[slurm]\ndirectives = ["--exclusive"]')
    words = ["--qos", "pair", "--workers", "other:nodes=2,cpus=2,memory=4G"]
    said = site.up(name, *words, "--", "true", site=own_hosts, code=125).stderr
    assert "QOSMaxNodePerUserLimit (only this cluster's other jobs count" in said


def test_the_autoscaler_gets_the_nodes_that_a_qos_allows(site, name):
    demand = StubDemand(site, name)
    own_hosts = site.profile('[slurm]\ndirectives = ["--exclusive"]')
    site.up(name, "--qos", "pair", "--max-nodes", 3, *demand.words, site=own_hosts)
    demand.request(*[{"CPU": 2}] * 3)
    eventually(lambda: len(site.status(name)["nodes"]) == 2)
    assert any("split a job of 2 nodes" in event for event in site.status(name)["events"])


def test_a_partition_that_lists_the_users_own_account_is_automatic(site):
    site.launcher("sites", "--detect", "--save", "found")
    found = json.loads(site.launcher("sites", "found", "--json").stdout)["partitions"]
    automatic = {name for name in found if found[name]["automatic"]}
    assert found.keys() - automatic == {"other-account", "scavenge"}
