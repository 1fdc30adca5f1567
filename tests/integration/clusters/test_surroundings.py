"""Every node gives the same code the same surroundings, whatever the caller's shell carried."""

import json
import re

import pytest
from helpers import eventually
from places import also_local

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
RANKS = (
    "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE"
    " SLURM_STEP_ID SLURM_STEP_NUM_TASKS SLURM_TASKS_PER_NODE PBS_NODENUM PBS_TASKNUM PBS_VNODENUM"
    " PMI_RANK PMIX_RANK OMPI_COMM_WORLD_RANK"
)
DUMP = ["--", "env", "-0"]


def parsed(text):
    return dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry)


def raylets_variables(place, node):
    """Tasks inherit these."""
    host = place.host_of(node)
    processes = place.survey(host)["processes"]
    pid = next(pid for pid, words in processes.items() if "/src/ray/raylet" in words)
    return parsed(place.run("cat", f"/proc/{pid}/environ", host=host).stdout)


class TestOnARealRay:
    @pytest.fixture(scope="class")
    def cluster(self, slurm_host):
        words = ["--env", "ray-cpu", "--gpus", 2, "--memory", "3G"]
        slurm_host.up("real", *words, nodes=2, env={"http_proxy": PROXY, "UV": "/bin/false"})
        yield lambda *command: slurm_host.launcher("exec", "real", "--", *command)
        slurm_host.launcher("down", "real")
        slurm_host.assert_clean()

    def test_tasks_see_the_job_and_their_gpus_but_no_rank(self, cluster):
        seen = json.loads(cluster("python", "jobs/report.py").stdout)
        assert sorted(seen["nodes"]) == ["n1", "n2"]
        for env in (seen["env"], *(node["env"] for node in seen["nodes"].values())):
            assert not env.keys() & {*RANKS.split(), "ROCR_VISIBLE_DEVICES", "UV"}
            assert env["SLURM_JOB_ID"] == seen["env"]["SLURM_JOB_ID"]
            assert sorted(env["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]
            assert seen["nodes"]["n1"]["address"] in env["no_proxy"].split(",")

    def test_rays_own_commands_find_the_dashboard_and_pass_the_proxy_by(self, cluster):
        script = 'ray list nodes && ray job list --address "$RAY_DASHBOARD_ADDRESS"'
        said = cluster("python", "-c", BEHIND_A_PROXY, "sh", "-c", script).stdout
        assert "Total: 2" in said
        assert "the proxy got" not in said

    def test_a_driver_below_uv_run_gets_its_workers_from_the_artifact(self, cluster):
        """Ray looks for `uv run` among the driver's ancestors, so a shell of that name will do."""
        script = 'mkdir $TMPDIR/p; cd $TMPDIR/p; echo \'python "$@"; exit\' >run; (exec -a uv sh run -c "$0")'
        driver = (
            "import ray, sys; print(ray.get(ray.remote(lambda: sys.prefix).remote(), timeout=60))"
        )
        assert re.search(
            r"^/dev/shm/launcher-\w+/env$", cluster("bash", "-c", script, driver).stdout, re.M
        )

    def test_a_task_that_runs_out_of_memory_fails_and_the_sweep_goes_on(self, cluster, slurm_host):
        done = cluster("python", "jobs/too_large.py")
        assert re.findall(r"^(?:\d|crashed)$", done.stdout, re.M) == ["1", "crashed", "2"]
        told = r"launcher ended ray::trial, which held \d+M, because n2 was about to run out"
        assert re.search(told, done.stderr + done.stdout)
        assert re.search(told, slurm_host.launcher("logs", "real", "--node", "n2").stdout)
        assert slurm_host.status("real")["state"] == "running"


@pytest.mark.stub_ray
def test_what_the_callers_shell_carries_and_what_setenv_overrides(place, name):
    caller = dict.fromkeys(["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"], "3")
    caller |= {"HTTPS_PROXY": PROXY, "NO_PROXY": "mine", "SSL_CERT_FILE": "/login/only.pem"}
    caller |= {"LAUNCHER_DEADLINE": "1", "PMIX_MCA_psec": "native"}
    given = ["PYTHONUNBUFFERED=", "SLURM_NTASKS=9", "LAUNCHER_CLUSTER=other", "TMPDIR=/var/tmp"]
    words = [word for each in given for word in ("--setenv", each)]
    said = place.up(name, *words, nodes=2, env=caller).stderr
    assert "--setenv LAUNCHER_CLUSTER does nothing" in said
    assert "left out SSL_CERT_FILE, because there is no /login/only.pem here" in said

    place.launcher("scale", name, "--nodes", 3)
    status = place.status(name)
    command = parsed(place.launcher("exec", name, *DUMP).stdout)
    assert command["RAY_DASHBOARD_ADDRESS"] == status["dashboard"]
    assert command["LAUNCHER_DEADLINE"] != "1"
    nodes = [raylets_variables(place, node["name"].partition("+")[0]) for node in status["nodes"]]
    for env in (command, *nodes):
        assert env.keys() & {*RANKS.split(), "SSL_CERT_FILE"} == {"SLURM_NTASKS"}
        assert env.keys() & {"SLURM_JOB_ID", "PBS_JOBID"}
        assert [f"{key}={env[key]}" for key in parsed("\0".join(given))] == [
            each.replace("other", name) for each in given
        ]
        assert env["PMIX_MCA_psec"] == "native"
        assert env["no_proxy"] == env["NO_PROXY"]
        assert {"mine", "127.0.0.1", "10.77.0.0/24", "10.77.0.13"} <= {*env["no_proxy"].split(",")}


@pytest.mark.stub_ray
def test_a_job_inherits_nothing_of_the_cluster_that_queued_it(place, name):
    second = f"{name}-b"
    waits = f"echo begun; until [ -e {name}.go ]; do sleep .1; done\n"
    waits += f"touch $TMPDIR/x && env -0 >{name}.env"
    queue = ["launcher", *place.up_words(second, "--detach", "--", "sh", "-c", waits)]
    ends = f"until launcher logs {second} | grep -q begun; do sleep .5; done; env -0"
    script = f'unset SLURM_JOB_ID PBS_JOBID; "$@" >&2 || exit; {ends}'
    first = parsed(place.up(name, "--timeline", "--", "sh", "-c", script, "-", *queue).stdout)
    place.write(f"{name}.go", "")
    place.launcher("wait", second)
    env = parsed((place.work / f"{name}.env").read_text())
    for folder in (first["LAUNCHER_NODE_DIR"], first["RAY_TMPDIR"]):
        assert [key for key, value in env.items() if folder in value] == []
    assert first.keys() - env.keys() >= {"RAY_PROFILING"}
    assert f"{env['RAY_TMPDIR']}/bin" in env["PATH"].split(":")  # so it can queue a third
    place.assert_clean()


@also_local
@pytest.mark.stub_ray
def test_the_login_nodes_soft_limits_are_lifted(place, name):
    limited = place.on_node(0, "ulimit -St 600 -Sv 4000000")
    done = place.up(name, "--", "bash", "-c", "ulimit -St; ulimit -Sv", env=limited)
    assert done.stdout == "unlimited\nunlimited\n"


@pytest.mark.stub_ray
def test_a_token_that_expired_in_the_queue_does_not_fail_srun(slurm, name):
    site = slurm.profile('prologue = "export SLURM_JWT=expired"')
    assert "SLURM_JWT" not in parsed(slurm.up(name, *DUMP, site=site).stdout)


@pytest.mark.stub_ray
def test_module_is_defined_for_a_caller_whose_shell_exports_no_functions(slurm, name):
    """Under zsh and tcsh, Environment Modules 5 leaves only its variables."""
    slurm.write(f"{name}-tool", "#%Module\nsetenv TOOL loaded\n")
    env = {"MODULESHOME": "/usr/share/modules", "MODULEPATH": slurm.work}
    site = slurm.profile(f'modules = ["{name}-tool"]')
    assert slurm.up(name, "--", "printenv", "TOOL", site=site, env=env).stdout == "loaded\n"
    eventually(lambda: not slurm.nodes_held(name))
