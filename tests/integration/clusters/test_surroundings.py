"""Every node gives the same code the same surroundings, whatever the caller's shell carried."""

import pytest
from helpers import eventually
from places import also_local

PROXY = "http://127.0.0.1:3128"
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
        assert (env.get("PRTE_MCA_ras") == "^slurm") == ("SLURM_JOB_ID" in env)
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
    assert env["TMPDIR"].removesuffix("tmp") + "bin" in env["PATH"].split(
        ":"
    )  # so it can queue a third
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


@pytest.mark.extended
@pytest.mark.stub_ray
def test_mpirun_starts_its_ranks_inside_a_slurm_job(mpi_programs, slurm_host, name):
    for mpirun in mpi_programs:
        ranks = [mpirun, "-n", 1, "echo", "a rank"]
        done = slurm_host.up(name, "--", *ranks, nodes=2)
        assert done.stdout == "a rank\n"
