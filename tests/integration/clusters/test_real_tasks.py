"""What the tasks of a real Ray see, and what happens to one that takes too much memory."""

import json
import re

import pytest

PROXY = "http://127.0.0.1:3128"
# Runs the rest of its arguments, and prints what a proxy on that port was sent meanwhile.
BEHIND_A_PROXY = """
import socket, subprocess, sys, threading
def record(server):
    while True:
        with server.accept()[0] as caller:
            print("the proxy got", caller.recv(9999), flush=True)
server = socket.create_server(("127.0.0.1", 3128))
threading.Thread(target=record, args=[server], daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def cluster(slurm_host):
    """Runs commands on a real Ray with two nodes, behind a proxy."""
    words = ["--env", "ray-cpu", "--gpus", 2, "--memory", "3G"]
    slurm_host.up("real", *words, nodes=2, env={"http_proxy": PROXY, "UV": "/bin/false"})
    yield lambda *command: slurm_host.launcher("exec", "real", "--", *command)
    slurm_host.launcher("down", "real")
    slurm_host.assert_clean()


def test_tasks_see_the_job_and_their_gpus_but_no_rank(cluster):
    seen = json.loads(cluster("python", "jobs/report.py").stdout)
    assert sorted(seen["nodes"]) == ["n1", "n2"]
    for env in (seen["env"], *(node["env"] for node in seen["nodes"].values())):
        assert not env.keys() & {"SLURM_PROCID", "SLURM_NTASKS", "ROCR_VISIBLE_DEVICES", "UV"}
        assert env["SLURM_JOB_ID"] == seen["env"]["SLURM_JOB_ID"]
        assert sorted(env["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
        assert seen["nodes"]["n1"]["address"] in env["no_proxy"].split(",")


def test_rays_own_commands_find_the_dashboard_and_pass_the_proxy_by(cluster):
    script = 'ray list nodes && ray job list --address "$RAY_DASHBOARD_ADDRESS"'
    said = cluster("python", "-c", BEHIND_A_PROXY, "sh", "-c", script).stdout
    assert "Total: 2" in said
    assert "the proxy got" not in said


def test_a_driver_below_uv_run_gets_its_workers_from_the_artifact(cluster):
    """Ray looks for `uv run` among the driver's ancestors, so a shell of that name will do."""
    script = """cd $TMPDIR; echo 'python "$@"; exit' >run; (exec -a uv sh run -c "$0")"""
    driver = "import ray, sys; print(ray.get(ray.remote(lambda: sys.prefix).remote(), timeout=60))"
    assert re.search(
        r"^/dev/shm/launcher-\w+/env$", cluster("bash", "-c", script, driver).stdout, re.M
    )


def test_a_task_that_runs_out_of_memory_fails_and_the_sweep_goes_on(cluster, slurm_host):
    done = cluster("python", "jobs/too_large.py")
    assert "results: [1, 'crashed', 2]" in done.stdout
    told = r"launcher ended ray::trial, which held \d+M, because n2 was about to run out"
    assert re.search(told, done.stderr + done.stdout)
    assert re.search(told, slurm_host.launcher("logs", "real", "--node", "n2").stdout)
    assert slurm_host.status("real")["state"] == "running"
