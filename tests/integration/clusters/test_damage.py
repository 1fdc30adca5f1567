"""Damaged files, closed streams and odd names cost the user nothing."""

import json
import random
import stat

import pytest
from helpers import eventually

pytestmark = pytest.mark.stub_ray

WAITS = 'echo kept >"$LAUNCHER_OUTPUT_DIR/$0"; echo begun; sleep 600'


def listed(place):
    done = place.launcher("ls", "--all", "--json")
    return {status["name"]: status["state"] for status in json.loads(done.stdout)}


def test_damaged_entries_and_unreadable_files_hide_no_other_cluster(slurm, name):
    env = {"XDG_STATE_HOME": slurm.work / name}
    slurm.run(
        "sh", "-c", 'umask 000; launcher "$@"', "-", *slurm.up_words(name, "--", "true"), env=env
    )
    for folder in (env["XDG_STATE_HOME"], env["XDG_STATE_HOME"] / "launcher"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    (entry,) = env["XDG_STATE_HOME"].glob("launcher/roots/*.json")
    for text in ("", "[1]"):
        entry.write_text(text)
        assert name in slurm.launcher("ls", "--all", env=env).stdout

    slurm.up(f"{name}-b", "--", "true")
    folder = slurm.outside(slurm.status(name)["folder"])
    for file in (folder / "attempts/1/ended.json", folder / "plan.json"):
        file.chmod(0)
        states = listed(slurm)
        file.chmod(0o600)
        assert (states.get(name, "unknown"), states[f"{name}-b"]) == ("unknown", "succeeded")
    (folder / "attempts/1/ended.json").write_text("[1]")
    assert listed(slurm)[name] == "succeeded"


@pytest.mark.parametrize("place", ["local", "slurm", "pbs"], indirect=True)
def test_a_cluster_with_an_empty_plan_is_read_stopped_and_replaced(place, name):
    result = "r" * 250
    place.up(name, "--detach", "--", "sh", "-c", WAITS, result)
    status = place.await_output(name, "begun")
    (place.outside(status["folder"]) / "plan.json").write_text("")
    logs = place.launcher("logs", name)
    assert logs.stdout == "begun\n"
    assert "plan.json is damaged" in logs.stderr
    place.launcher("pull", name)
    assert (place.work / "results" / name / result).read_text() == "kept\n"
    place.launcher("down", name)
    place.assert_clean()
    place.up(name, "--", "true")


def test_closed_output_is_explained_and_stops_nothing(local, name):
    words = local.up_words(name, "--", "sh", "-c", "while echo line; do sleep .1; done")
    done = local.run(
        "bash", "-c", 'launcher "$@" | head -1; exit $PIPESTATUS', "-", *words, code=141
    )
    assert f"does not stop {name}: `launcher wait {name}`" in done.stderr
    assert local.status(name)["state"] == "running"

    words = local.up_words(f"{name}-b", "--", "sh", "-c", "echo lost; exit 7")
    done = local.run("bash", "-c", 'launcher "$@" >&- <&-', "-", *words, code=7)
    assert "Traceback" not in done.stderr


def test_a_killed_agents_tasks_cannot_make_its_folder_again(slurm, name):
    writer = 'echo begun; while :; do mkdir -p "$TMPDIR/a"; done'
    client = slurm.start(*slurm.up_words(name, "--", "sh", "-c", writer))
    slurm.kill(slurm.await_output(name, "begun")["nodes"][0], "agent.pyz agent")
    assert client.finish().returncode == 125
    slurm.assert_clean()


def test_no_secret_outlives_a_cluster_that_nobody_looks_at(slurm, name):
    words = ["--setenv", "KEY", "--max-restarts", 1, "--detach", "--", "true"]
    slurm.up(name, *words, env={"KEY": "value-never-kept"})
    folder = slurm.outside(f"/scratch/alice/launcher/clusters/{name}/1")
    eventually((folder / "attempts/1/finished").exists)
    assert not slurm.run("grep", "-rl", "value-never-kept", folder, code=1).stdout


def test_an_upload_that_fills_the_disk_leaves_it_as_it_was(slurm, laptop, name):
    folder = laptop.home / name
    folder.mkdir()
    (folder / "large").write_bytes(random.Random(0).randbytes(9 << 20))
    site = laptop.profile('scratch = ["/scratch/small/filled"]')
    words = ["--workdir", folder, "--artifact", slurm.stub, "--", "true"]
    assert "No space left" in laptop.up(name, *words, site=site, code=125).stderr
    assert not slurm.run("find", "/scratch/small/filled", "-size", "+100k").stdout
    slurm.run("rm", "-r", "/scratch/small/filled")


def test_a_copy_is_as_young_as_its_job_and_never_runs_incomplete(slurm, name):
    folder = slurm.work / name
    slurm.run("mkdir", folder)
    slurm.run("touch", "-d", "1 year ago", folder / "input")
    site = slurm.profile('[slurm]\ndirectives = ["--hold"]')
    words = ["--snapshot", "--workdir", folder, "--detach", "--", "echo", "ran"]
    slurm.up(name, *words, site=site)
    status = slurm.status(name)
    assert not slurm.run("find", status["folder"], "-mtime", "+14").stdout
    slurm.run("rm", f"{status['folder']}/workdir/input")
    slurm.run("scontrol", "release", status["job"])
    done = slurm.launcher("wait", name, code=125)
    assert "workdir/input" in done.stderr
    assert not done.stdout


def test_a_queued_job_outlasts_a_purge_of_the_pieces_that_it_reuses(slurm, name):
    site = slurm.profile(f'scratch = ["/scratch/alice/{name}"]\n[slurm]\ndirectives = ["--hold"]')
    old_files = ["find", f"/scratch/alice/{name}", "-type", "f"]
    words = ["--detach", "--", "echo", "ran"]
    slurm.up(f"{name}-a", *words, site=site)
    slurm.launcher("down", f"{name}-a")
    slurm.run(*old_files, "-exec", "cp", "{}", "{}.own", ";", "-exec", "mv", "{}.own", "{}", ";")
    slurm.run(*old_files, "-exec", "touch", "-d", "15 days ago", "{}", "+")
    slurm.up(name, *words, site=site)
    assert slurm.run(*old_files, "-mtime", "+14", "-print", "-delete").stdout
    slurm.run("scontrol", "release", slurm.status(name)["job"])
    assert slurm.launcher("wait", name).stdout == "ran\n"
    slurm.run("rm", "-r", f"/scratch/alice/{name}")
