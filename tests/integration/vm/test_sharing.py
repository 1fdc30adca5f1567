"""What two clients of NFS must agree on, and what systemd does to a node."""

from concurrent.futures import ThreadPoolExecutor

from helpers import USER_ID

RACE_FOR_LEASES = """import pathlib, sys
from launcher.node.host.kernel_caches import CacheLease
leases = [CacheLease.take(pathlib.Path(sys.argv[1]), 0, 1) for _ in range(20)]
print(*(lease.folder.name for lease in leases))"""


def on_both_nodes(slurm, *words):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(slurm.run, *words, host=host) for host in ("n1", "n2")]
    return [run.result().stdout for run in runs]


def test_no_two_hosts_get_the_same_cache_of_kernels(slurm, name):
    found = on_both_nodes(slurm, "python", "-c", RACE_FOR_LEASES, f"/scratch/alice/{name}")
    assert sorted(map(int, " ".join(found).split())) == list(range(40))


def test_a_later_job_on_another_host_takes_over_the_cache_and_may_lock_it(slurm, name):
    script = 'cd "$TORCHINDUCTOR_CACHE_DIR/.." && pwd && ls; mkdir -p inductor; touch made-by-$0'
    script = f'mkdir -p "$TORCHINDUCTOR_CACHE_DIR"; {script}'
    words = [
        "--artifact",
        slurm.stub,
        "--gpus",
        1,
        "--setenv",
        f"LAUNCHER_DATA_DIR=/scratch/alice/{name}",
    ]
    first, second = (
        slurm.up(name, *words, f"--directive=--nodelist={host}", "--", "sh", "-c", script, host)
        for host in ("n1", "n2")
    )
    assert "flock" not in first.stderr
    assert first.stdout.split()[0] == second.stdout.split()[0]
    assert "made-by-n1" in second.stdout.split()


def test_of_two_hosts_that_claim_an_outcome_only_one_wins(slurm, name):
    folder = f"/scratch/alice/{name}"
    slurm.run("mkdir", folder)
    (library,) = slurm.installed.glob("venv/lib/*/site-packages/launcher/data/scripts/lib")
    script = f"""source {library}/outcome.sh
for n in {{1..50}}; do claim_file {folder}/$n $HOSTNAME; echo "$n $(<{folder}/$n)"; done"""
    first, second = on_both_nodes(slurm, "bash", "-c", script)
    assert first == second
    assert {line.split()[1] for line in first.splitlines()} <= {"n1", "n2"}


def test_a_worker_sees_each_edit_rename_and_deletion_at_once(slurm, name):
    """NFS would otherwise serve the old file, or deny the new name, for up to a minute."""
    project = slurm.work / name
    slurm.run("mkdir", project)

    def launcher(*words):
        return slurm.run("env", "--chdir", project, "launcher", *words).stdout

    slurm.write(f"{name}/a", "0")
    launcher(*slurm.up_words(name, "--artifact", slurm.stub, "--snapshot", nodes=2))
    worker = slurm.status(name)["nodes"][1]["name"]
    look = ["exec", name, "--node", worker, "--", "sh", "-c", "grep -s . a b; true"]
    assert launcher(*look) == "a:0\n"
    slurm.write(f"{name}/a", "1")
    assert launcher(*look) == "a:1\n"
    (project / "a").rename(project / "b")
    assert launcher(*look) == "b:1\n"
    launcher("down", name)
    slurm.assert_clean()


def test_a_logout_that_empties_dev_shm_is_named_as_the_cause(slurm, name):
    slurm.up(name, "--artifact", slurm.stub, "--directive=--nodelist=n3")
    slurm.guest.run("useradd", "--uid", USER_ID, "alice")
    slurm.guest.run("systemd-run", "--wait", "-pUser=alice", "-pPAMName=login", "true")
    said = slurm.launcher("wait", name, code=125).stderr
    assert "systemd's RemoveIPC is on here" in said
    slurm.assert_clean()
