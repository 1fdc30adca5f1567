"""Looking at a cluster never harms it, however late the scheduler's answers are."""

import json

import pytest
from helpers import eventually

pytestmark = pytest.mark.stub_ray

WAITS = 'echo begun; until [ -e "$0.go" ]; do sleep .1; done; exit 7'
# The submission is held back. A looker's questions are answered at once, but the answers arrive
# only after the job is running. By then, "there is no such job" is out of date.
LATE = """await() {{ until [ -e "{gates}.$1" ]; do sleep .1; done; }}
case $0 in
*/sbatch | */qsub) : >"{gates}.held"; await submit; real "$@" ;;
*) [ -n "$LOOKER" ] || {{ real "$@"; exit; }}
  answer=$(real "$@"); code=$?
  : >"{gates}.$LOOKER"; await answer; echo "$answer"; exit $code ;;
esac"""
COMMANDS = ["sbatch", "squeue", "qsub", "qselect"]


def look_during_submission(place, name, env, lookers, await_nodes):
    """Returns what each of the commands in `lookers` has printed."""
    eventually((place.work / f"{name}.held").exists)
    started = {
        key: place.start(*words, env=env | {"LOOKER": key}) for key, words in lookers.items()
    }
    for key in lookers:
        eventually((place.work / f"{name}.{key}").exists)
    place.write(f"{name}.submit", "")
    await_nodes()
    place.write(f"{name}.answer", "")
    return {key: looker.finish() for key, looker in started.items()}


def test_an_answer_from_before_the_submission_ends_nothing(place, name):
    lookers = {"status": ["status", name, "--json"], "ls": ["ls"], "up": place.up_words(name)}
    lookers["gc"] = ["gc", "--site", place.site, "--dry-run"]
    with place.wrapping_all(COMMANDS, LATE.format(gates=place.work / name)) as env:
        client = place.start(*place.up_words(name, "--", "sh", "-c", WAITS, name), env=env)
        seen = look_during_submission(place, name, env, lookers, client.process.stdout.readline)
        place.write(f"{name}.go", "")
        assert client.finish().returncode == 7
    assert json.loads(seen["status"].stdout)["state"] == "running"
    assert f"there is a cluster named {name} already" in seen["up"].stderr


def test_an_answer_from_before_a_further_jobs_submission_cancels_nothing(slurm, name):
    with slurm.wrapping_all(COMMANDS, LATE.format(gates=slurm.work / name)) as env:
        gate = slurm.write(f"{name}.submit", "")
        slurm.up(name, env=env)  # a further job is submitted with the PATH of `up`
        gate.unlink()
        gate.with_suffix(".held").unlink()
        scaling = slurm.start("scale", name, "--nodes", 2, env=env)
        look_during_submission(slurm, name, env, {"ls": ["ls"]}, scaling.process.wait)
    assert scaling.finish().returncode == 0
    status = slurm.status(name)
    assert (len(status["nodes"]), status["events"], slurm.nodes_held(name)) == (2, [], 2)


def test_one_query_serves_all_of_a_users_clusters(place, name):
    kind, held = ("pbs", "-h") if place.site == "hawk" else ("slurm", "--hold")
    site = place.profile(f'[{kind}]\ndirectives = ["{held}"]')
    for number in range(3):
        place.up(f"{name}-{number}", "--detach", site=site)
    calls = place.write(f"{name}.calls", "")
    counted = ["squeue", "sacct", "scontrol", "qstat", "qselect"]
    with place.wrapping_all(counted, f'echo "$0" >>{calls}; real "$@"') as env:
        listed = json.loads(place.launcher("ls", "--json", env=env).stdout)
    assert [each["state"] for each in listed if name in each["name"]] == ["queued"] * 3
    assert len(calls.read_text().splitlines()) == 1


def test_the_site_says_which_run_of_a_name_is_the_latest(slurm, laptop, name):
    saves = 'echo "$0" >"$LAUNCHER_OUTPUT_DIR/model"'
    laptop.up(name, "--", "sh", "-c", saves, "first")
    slurm.up(name, "--detach", "--", "sh", "-c", f"{saves}; echo saved; sleep 600", "second")
    slurm.await_output(name, "saved")

    folder = laptop.home / f"{name}.bin"
    folder.mkdir()
    (folder / "ssh").write_text("#!/bin/sh\necho 'Connection refused' >&2; exit 255\n")
    (folder / "ssh").chmod(0o755)
    offline = {"PATH": f"{folder}:{laptop.installed}/venv/bin:/usr/bin:/bin"}
    assert "last seen from here" in laptop.launcher("status", name, env=offline).stderr
    laptop.launcher("down", name, env=offline, code=125)

    status = laptop.status(name)
    assert (status["run"], status["state"]) == (2, "running")
    laptop.launcher("pull", name, "--output", laptop.home / name)
    assert (laptop.home / name / "model").read_text() == "second\n"
    laptop.launcher("down", name)
    assert not slurm.nodes_held(name)
