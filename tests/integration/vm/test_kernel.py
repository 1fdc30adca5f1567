"""What only a real kernel shows: cgroups, NFS and systemd. These clusters run the stub of Ray."""

import re

import pytest

MEBIBYTES = 2048


@pytest.fixture(scope="module")
def small(guest_host):
    """Runs commands on a node that has one CPU, one of two GPUs and little memory."""
    words = ["--artifact", guest_host.stub, "--cpus", 1, "--gpus", 1, "--memory", f"{MEBIBYTES}M"]
    guest_host.launcher("up", "--site", guest_host.site, "--name", "small", *words)
    folder = guest_host.status("small")["folder"]

    def run(*command):
        return guest_host.launcher("exec", "small", "--no-sync", "--", *command)

    run.mark = f"{folder}/attempts/1/nodes/0/memory-full"
    yield run
    guest_host.launcher("down", "small")


@pytest.mark.short
def test_the_memory_guard_ends_a_hungry_task_before_the_kernel_does(small):
    done = small("python", "jobs/fill_memory.py", "task", small.mark)
    assert done.stdout == "hungry: -9\nalive: 4\n"
    assert re.search(rf"launcher ended python, .* of its {MEBIBYTES}M of memory", done.stderr)


def test_a_full_ramdisk_is_named_and_no_task_is_ended_for_it(small, guest_host):
    assert small("python", "jobs/fill_memory.py", "ramdisk", small.mark).stdout == "alive: 4\n"
    log = guest_host.launcher("logs", "small").stdout
    assert re.search(r"\d{4}M in the object store and in files in RAM, .*/dev/shm/filler", log)


def test_a_million_names_in_the_kernels_cache_do_not_count(small):
    held = (MEBIBYTES - 400) << 20
    done = small("python", "jobs/fill_memory.py", "names", small.mark, held)
    assert done.stdout == "charged: True\nfull: False\nalive: 4\n"


def test_the_cgroup_is_found_behind_a_new_sysfs(guest_host):
    """A setuid Apptainer mounts one. `unshare` stands in for it, as conda-forge has none."""
    look = "import sys; from launcher.node.host.cgroups import *; print(own_cgroups(sys.argv[1]))"
    script = """as_alice="setpriv --reuid 4242 --regid 4242 --clear-groups"
$as_alice sleep 60 >/dev/null 2>&1 &
unshare -m sh -ec 'umount -l /sys; mount -t sysfs none /sys; exec "$@"' sh $as_alice "$1" -c "$2" $!
kill $!"""
    found = guest_host.guest.shell(script, guest_host.installed / "venv/bin/python", look)
    assert re.search(r"/proc/\d+/root/sys/fs/cgroup", found)


def test_a_node_has_its_own_cpu_and_cannot_open_another_jobs_gpu(small):
    script = """import os, sys
sys.path.insert(0, os.path.dirname(os.environ["TMPDIR"]) + "/agent.pyz")
from launcher_node.host.gpus import usable_render_devices
print(len(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"], *usable_render_devices())"""
    assert small("python", "-c", script).stdout == "1 1 renderD128\n"


@pytest.mark.short
def test_a_job_on_two_nodes_keeps_its_results_on_nfs_where_root_is_nobody(guest_host, name):
    slurm = guest_host
    script = 'stat -fc %T "$LAUNCHER_OUTPUT_DIR"; echo kept >"$LAUNCHER_OUTPUT_DIR/result"'
    words = ["--artifact", slurm.stub, "--nodes", 2, "--cpus", 1, "--memory", "2G"]
    done = slurm.launcher(
        "up", "--site", slurm.site, "--name", name, *words, "--", "sh", "-c", script
    )
    assert done.stdout == "nfs\n"
    slurm.launcher("pull", name)
    assert (slurm.work / f"results/{name}/result").read_text() == "kept\n"
    assert "denied" in slurm.as_root("n1", "sh", "-c", "touch /scratch/alice/x 2>&1 || true")
