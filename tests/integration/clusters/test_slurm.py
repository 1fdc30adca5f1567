"""What only Slurm has: a queue, a submit filter, and allocations that the user already holds."""

import json
import re

import pytest

GIB = 1 << 30


@pytest.mark.extended
def test_several_gpus_a_node_pass_the_filter_and_make_one_ray_node(slurm, name):
    """The bed's GPUs are counted and handed out by Slurm, but they are not devices."""
    words = ["--env", "ray-cpu", "--gpus", 2, "--cpus", 4, "--", "python", "jobs/report.py"]
    done = slurm.up(name, *words, nodes=2)
    assert "(8 CPUs, 4 GPUs, 8G in all) on gpu-a100 (A100 80 GB) for 1h" in done.stderr
    nodes = json.loads(done.stdout)["nodes"]
    assert [nodes[host]["resources"]["CPU"] for host in ("n1", "n2")] == [3, 4]
    for node in nodes.values():
        assert node["resources"]["GPU"] == 2
        assert sorted(node["env"]["CUDA_VISIBLE_DEVICES"].split(",")) == ["0", "1"]


@pytest.mark.parametrize(
    "request_",
    ["", "--cpus 48 --nodes 3", "--gpus 1", "--gpus 2 --time 48h", "--cpus 3 --memory 11904M"],
)
def test_the_filter_accepts_the_header(slurm, request_):
    script = slurm.launcher("up", "--site", "delftblue", *request_.split(), "--dry-run").stdout
    assert "to start at" in slurm.run("sbatch", "--test-only", stdin=script).stderr


@pytest.mark.stub_ray
def test_a_refusal_by_the_filter_is_passed_on_and_leaves_no_cluster(slurm, name):
    done = slurm.up(name, site="slurm", code=125)
    assert "Slurm refused the job" in done.stderr
    assert "give --mem-per-cpu, not --mem" in done.stderr
    assert name not in slurm.launcher("ls", "--all").stdout


@pytest.mark.stub_ray
def test_a_queued_job_shows_the_reason_and_ctrl_c_withdraws_it(slurm, name):
    held = slurm.profile('[slurm]\ndirectives = ["--hold"]')
    client = slurm.start(*slurm.up_words(name, "--", "true", site=held))
    said = iter(client.process.stderr.readline, "")
    assert "Waiting in the queue: JobHeldUser\n" in said
    status = slurm.status(name)
    assert (status["state"], status["reason"]) == ("queued", "JobHeldUser")
    client.signal("INT")
    assert client.finish().returncode == 130
    assert slurm.accounting(status["job"])["JobState"] == "CANCELLED"


@pytest.mark.stub_ray
def test_a_job_that_can_never_start_is_withdrawn_and_explained(slurm, name):
    """Slurm takes a job that is over its partition's limit, and lets it wait for ever."""
    site = slurm.profile('[slurm]\ndirectives = ["--time=9-0"]')
    done = slurm.up(name, "--", "true", site=site, code=125)
    assert "--time is over the partition's limit" in done.stderr
    assert slurm.accounting(slurm.status(name)["job"])["JobState"] == "CANCELLED"


@pytest.mark.stub_ray
def test_a_lost_answer_from_sbatch_makes_no_second_job(slurm, name):
    """A stand-in for a timeout: the real sbatch runs, and its answer is thrown away."""
    shim = slurm.work / name
    shim.mkdir(mode=0o755)
    lose = '/usr/bin/sbatch "$@" >/dev/null; echo "Socket timed out on send/recv" >&2; exit 1'
    slurm.write(f"{name}/sbatch", f"#!/bin/sh\n{lose}\n").chmod(0o755)
    held = slurm.profile('[slurm]\ndirectives = ["--hold"]')
    words = slurm.up_words(name, "--detach", site=held)
    slurm.run("sh", "-c", f'PATH={shim}:$PATH exec launcher "$@"', "-", *words)
    assert slurm.run("squeue", "-ho", "%i").stdout.split() == [slurm.status(name)["job"]]


@pytest.mark.stub_ray
def test_a_silent_scheduler_is_not_an_ended_job(slurm, name):
    slurm.up(name, "--detach", site=slurm.profile('[slurm]\ndirectives = ["--hold"]'))
    settings = (slurm.folder / "state/etc/slurm.conf").read_text()
    deaf = slurm.write("deaf.conf", settings + "SlurmctldPort=1\nMessageTimeout=1\n")
    done = slurm.launcher("status", name, "--json", env={"SLURM_CONF": deaf})
    assert json.loads(done.stdout)["state"] == "unknown"
    assert slurm.status(name)["state"] == "queued"


@pytest.mark.stub_ray
def test_a_prologue_that_fails_is_shown(slurm, name):
    done = slurm.up(name, site=slurm.profile('modules = ["2026", "a b"]'), code=125)
    assert "ended before any node started" in done.stderr
    assert "module: command not found" in done.stderr


@pytest.mark.stub_ray
def test_awkward_folders_and_stray_variables_do_no_harm(slurm, name):
    odd = "/scratch/alice/it's 100%j #$$(x)"
    site = slurm.profile(f"scratch = [{json.dumps(odd)}]")
    workdir = slurm.work / 'a "b" $c'
    slurm.run("mkdir", workdir)
    where = ["sh", "-c", "pwd; printenv SLURM_SUBMIT_DIR"]
    stray = {"SBATCH_GRES": "gpu:1", "SBATCH_EXPORT": "NONE", "SQUEUE_PARTITION": "gpu-a100"}
    done = slurm.up(name, "--workdir", workdir, "--", *where, site=site, env=stray)
    assert done.stdout == f"{workdir}\n{slurm.work}\n"
    folder = slurm.status(name)["folder"]
    assert folder.startswith(odd.replace("$$", "$"))
    assert (slurm.outside(folder) / "attempts/1/job.log").exists()


@pytest.mark.extended
def test_inside_salloc_up_uses_the_allocation(slurm, name):
    salloc = ["salloc", "-N2", "-n4", "--ntasks-per-node=2", "-c2", "--mem-per-cpu=1500M"]
    salloc += ["-pgpu-a100", "--gpus-per-task=1"]
    up = f"launcher up --name {name} --env ray-cpu"
    script = f"! {up} --nodes 3 && ! {up} --partition compute && {up} -- python jobs/report.py"
    done = slurm.run(*salloc, "sh", "-c", script)
    job = re.search(r"Granted job allocation (\d+)", done.stderr)[1]
    assert "try: --nodes 2 or less" in done.stderr
    assert "--partition has no meaning inside" in done.stderr
    assert slurm.status(name)["job"] == job
    nodes = json.loads(done.stdout)["nodes"].values()
    assert sorted((n["resources"]["CPU"], n["resources"]["GPU"]) for n in nodes) == [(3, 2), (4, 2)]
    assert all(3 * GIB < n["resources"]["memory"] / 0.7 < 6000 << 20 for n in nodes)
    slurm.assert_clean()


@pytest.mark.stub_ray
def test_in_the_users_own_batch_script_down_leaves_the_job_running(slurm, name):
    steps = [
        f"launcher up --site delftblue --name {name}",
        "launcher exec -- hostname",
        "launcher down --force",
        "echo still here",
        # From inside a step that holds every CPU, as under `srun --pty bash`.
        f"srun launcher up --name {name} -- sh -c 'exit 7'",
    ]
    header = ["-n1", "-c2", "--mem-per-cpu=2G", f"-o{name}.out", "--parsable"]
    job = slurm.run("sbatch", *header, "--wrap", " && ".join(steps)).stdout.strip()
    assert slurm.accounting(job)["ExitCode"] == "7:0"
    assert "\nn1\n" in (slurm.work / f"{name}.out").read_text()
    assert "still here" in (slurm.work / f"{name}.out").read_text()
    slurm.assert_clean()
