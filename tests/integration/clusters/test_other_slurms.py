"""Slurms that are not set up like DelftBlue's. The bed's nodes have two threads a core."""

import re

import pytest

pytestmark = pytest.mark.stub_ray

SALLOC = ["salloc", "-punfiltered", "-N1", "-n1"]
LOGIND = "mkdir -p /run/systemd/seats /etc/systemd/logind.conf.d && echo RemoveIPC=yes >$0"
LOGIND_FILE = "/etc/systemd/logind.conf.d/zz.conf"


def unfiltered(slurm, partition="", rules=""):
    return slurm.profile(
        f"[slurm]\n{rules}\n[partitions.unfiltered]\ncpus = 48\nmemory = '180G'\n{partition}"
    )


def test_an_allocation_that_takes_one_thread_of_each_core(slurm, name):
    allocation = [*SALLOC, "-c4", "--mem=4G", "--hint=nomultithread"]
    done = slurm.run(*allocation, "launcher", "up", "--name", name, "--", "echo", "ran")
    assert done.stdout == "ran\n"
    assert slurm.status(name)["resources"]["cpus"] == 4


@pytest.mark.parametrize(
    ("directives", "seen"), [('["--gpus-per-node=2"]', "0,1"), ("[]", "")], ids=["other", "no-gres"]
)
def test_a_profile_that_drops_gres(slurm, name, directives, seen):
    site = unfiltered(
        slurm, "gpus = 2", f'gpus = "gres"\ndrop = ["--gres"]\ndirectives = {directives}'
    )
    words = [
        "--partition",
        "unfiltered",
        "--gpus",
        2,
        "--",
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES",
    ]
    assert slurm.up(name, *words, site=site).stdout == f"{seen}\n"


def test_a_step_that_gets_too_few_gpus_says_so(slurm, name):
    """Only some releases of Slurm do this, so the node is made to see what they would give it."""
    words = ["--gpus", 2, "--cpus", 4]
    said = slurm.up(name, *words, env=slurm.on_node(0, "SLURM_STEP_GPUS=0"), code=125).stderr
    assert "Slurm gave this node's step 1 of its 2 GPUs" in said


def test_memory_over_the_limit_for_a_cpu_reaches_the_step(slurm, name):
    """Slurm answers a request for one CPU of 4G with two of 2G."""
    hold = "import time; data = b'x' * (2200 << 20); time.sleep(4); print('held')"
    words = ["--partition", "unfiltered", "--cpus", 1, "--", "python", "-c", hold]
    assert slurm.up(name, *words, site=unfiltered(slurm)).stdout == "held\n"


def test_amd_nodes_get_hips_variable_alone_inside_an_allocation_too(slurm, name):
    site = unfiltered(slurm, 'gpus = 2\ngpu_vendor = "amd"')
    up = ["launcher", "up", "--site", site, "--name", name, "--", "env"]
    done = slurm.run(*SALLOC, "-c48", "--mem=4G", "--gres=gpu:2", *up)
    assert re.findall(r"^\w+(?:_VISIBLE_DEVICES|_ORDINAL)=.*", done.stdout, re.M) == [
        "HIP_VISIBLE_DEVICES=0,1"
    ]
    assert slurm.status(name)["resources"]["gpu_vendor"] == "amd"


def test_a_heterogeneous_job_is_refused_in_plain_words(slurm, name):
    part = ["-punfiltered", "-n1", "-c2", "--mem=2G"]
    script = f"launcher up --name {name} -- true"
    job = slurm.run("sbatch", "--parsable", f"-o{name}.out", *part, ":", *part, "--wrap", script)
    assert slurm.recorded_code(job.stdout.strip()) == 125
    assert "is a heterogeneous job" in (slurm.work / f"{name}.out").read_text()


def test_a_logout_under_remove_ipc_is_warned_of_and_named(slurm, name):
    """The bed has no systemd: its settings are written, and the files deleted, by hand."""
    slurm.as_root("n1", "sh", "-c", LOGIND, LOGIND_FILE)
    try:
        client = slurm.start(*slurm.up_words(name, "--", "sh", "-c", "echo begun; sleep 600"))
        slurm.await_output(name, "begun")
        slurm.run("sh", "-c", "rm -rf /dev/shm/launcher-*", host="n1")
        assert "systemd's RemoveIPC is on here" in client.finish().stderr
        checked = slurm.launcher("doctor", "--site", "delftblue", "--deep", code=None)
        assert "systemd's RemoveIPC is on" in checked.stdout
    finally:
        slurm.as_root("n1", "rm", "-r", LOGIND_FILE, "/run/systemd")
    slurm.assert_clean()
