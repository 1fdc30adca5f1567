"""Getting an artifact onto the nodes."""

import json
import shutil

import conda_pack
import pytest
from helpers import TESTS, give_to_user
from stubbed import stub_claiming

from launcher.build.conda import solve as conda
from launcher.build.lock.locking import checked_lock
from launcher.build.pip import install as pip
from launcher.build.spec.finding import Search

WHERE = ["--", "sh", "-c", 'echo "$CONDA_PREFIX $TMPDIR"']
FOUR_CORES = "nproc() { echo 4; }"
OLD_GETCONF = """#!/bin/sh
if [ "$1" = GNU_LIBC_VERSION ]; then echo glibc 2.28; else exec /usr/bin/getconf "$@"; fi
"""


@pytest.fixture(scope="module")
def own_tarball(workspace, downloads):
    """An old Ray packed by conda-pack itself, as a user would."""
    spec = Search().find(TESTS / "envs/old-ray").spec
    lock, prefix = checked_lock(spec), workspace / "own"
    conda.install(spec, lock.conda, prefix, str(prefix), downloads)
    pip.install(spec, lock, prefix, downloads)
    (prefix / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
    (prefix / "etc/conda/activate.d/lax.sh").write_text('export ACTIVATED="yes$NEVER_SET"\n')
    path = workspace / "own.tar.gz"
    conda_pack.pack(prefix=str(prefix), output=str(path), compress_level=1, n_threads=2)
    shutil.rmtree(prefix)
    path.chmod(0o644)
    return path


@pytest.mark.parametrize("place", ["pbs"], indirect=True)
@pytest.mark.extended
def test_a_users_own_tarball_of_an_old_ray_starts_only_without_auth(place, name, own_tarball):
    words = ["--artifact", own_tarball, "--", "python", "jobs/report.py"]
    refusal = place.up(name, *words, code=125).stderr
    assert "Ray 2.47.1 has no token authentication" in refusal
    assert "--no-auth" in refusal

    done = place.up(name, "--no-auth", *words, nodes=2, env={"SHELLOPTS": "nounset"})
    seen = json.loads(done.stdout)
    assert seen["ray"] == "2.47.1"
    assert [node["env"]["ACTIVATED"] for node in seen["nodes"].values()] == ["yes", "yes"]
    assert not place.status(name)["dashboard"].endswith(":0")
    place.assert_clean()


def test_the_compute_nodes_have_no_zstd_or_python(slurm):
    for tool in ("zstd", "python3", "conda"):
        assert slurm.run("env", "PATH=/usr/bin:/bin", tool, "-V", host="n1", code=None).returncode


@pytest.mark.parametrize(
    "damage",
    ["openssl() { false; }; truncate -s -1000", "shred -n1 -x -s 64 "],
    ids=["cut, with no openssl", "altered"],
)
@pytest.mark.stub_ray("pbs")
def test_each_node_verifies_the_artifact(place, name, damage):
    """On Slurm it is the real tarball, where the damage also meets zstd."""
    original = place.stub_file if place.on_stub else place.artifact
    copy = place.work / f"{name}-{original.name}"
    shutil.copy(original, copy)
    shutil.copy(f"{original}.json", f"{copy}.json")
    give_to_user(copy)
    after_submitting = place.on_node(0, f"{FOUR_CORES}; {damage} {copy}")
    done = place.up(name, "--artifact", f"site:{copy}", env=after_submitting, code=125)
    assert f"failed while staging on {place.node_names(1)[0]}" in done.stderr
    assert "cut off or has been altered" in done.stderr
    assert done.stderr.count("error:") == 1
    place.assert_clean()
    copy.unlink()


@pytest.mark.parametrize("cores", [2, 4])
def test_the_sites_pieces_are_staged_in_one_pass_or_side_by_side(slurm, name, cores):
    """The agent runs from what was staged, and refuses the low limit before it starts Ray."""
    node = slurm.on_node(0, f"nproc() {{ echo {cores}; }}; ulimit -n 200")
    assert "ulimit -n" in slurm.up(name, env=node, code=125).stderr
    slurm.assert_clean()


def test_a_node_refuses_a_tarball_that_needs_a_newer_glibc(slurm, name):
    """A getconf that answers as on RHEL 8 stands in for an old node."""
    folder = slurm.work / name
    folder.mkdir()
    (folder / "getconf").write_text(OLD_GETCONF)
    (folder / "getconf").chmod(0o755)
    artifact = stub_claiming(slurm, name, glibc="2.31")
    give_to_user(folder)
    site = slurm.profile(f"prologue = 'PATH={folder}:$PATH'")
    done = slurm.up(name, "--artifact", artifact, site=site, code=125)
    assert "this node has glibc 2.28, and the tarball needs 2.31" in done.stderr
    assert "--format sif" in done.stderr
    slurm.assert_clean()
    shutil.rmtree(folder)


@pytest.mark.stub_ray
def test_a_small_ramdisk_and_a_long_shared_tmpdir_give_way_to_local_disk(slurm, name):
    long = "/scratch/alice/" + "t" * 55
    slurm.run("mkdir", "-p", long)
    site = slurm.profile('ramdisk = ["/nonexistent", "/run/noexec", "/run/small"]')
    done = slurm.up(name, *WHERE, site=site, env={"TMPDIR": long})
    assert all(path.startswith("/tmp/launcher-") for path in done.stdout.split())
    assert "warning: n1: staged to local disk (/tmp): /run/small has 100M free" in done.stderr
    slurm.assert_clean()


def test_a_job_with_little_memory_stages_to_disk(local, name):
    large = stub_claiming(local, name, unpacked_size=600 << 20)
    done = local.up(name, "--artifact", large, "--memory", "2G", *WHERE, env={"TMPDIR": "/proc"})
    assert all(path.startswith("/tmp/launcher-") for path in done.stdout.split())
    assert "would leave Ray too little of the job's 2048M" in done.stderr


def test_openmps_marks_go_with_their_processes_and_not_before(local):
    script = """
source "$0/folders.sh"; sleep 600 & marks=/dev/shm/__KMP_REGISTERED_LIB_
touch "$marks"{$$,$!}_$UID; kill -KILL $!; wait
clear_own_folders; rm "$marks$$_$UID"
"""
    scripts = next(
        local.installed.glob("venv/lib/*/site-packages/launcher/**/stage/folders.sh")
    ).parent
    local.run("bash", "-c", script, scripts)
    local.assert_clean()


@pytest.mark.stub_ray
def test_no_room_anywhere(place, name):
    site = place.profile('ramdisk = ["/run/small"]\ndisk = ["/run/noexec"]')
    done = place.up(name, site=site, code=125)
    assert "no room for the environment" in done.stderr
    assert "/run/small has 100M free" in done.stderr
    assert "programs cannot be run from /run/noexec" in done.stderr
    place.assert_clean()
