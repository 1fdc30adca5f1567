"""Schedulers that answer late or not at all, and shared storage that shows new files late."""

import pytest
from helpers import eventually, needs

pytestmark = pytest.mark.stub_ray

HELD = '[slurm]\ndirectives = ["--hold"]'


def test_no_host_waits_for_a_name_that_it_once_found_missing(place, name):
    """The bed remembers a missing name for an hour, so one plain look would hang this test."""
    needs("bindfs")
    site = place.profile('scratch = ["/scratch/nfs/launcher"]\n[pbs]\nplace = "scatter:excl"')
    script = f"echo begun; until [ -e {name}.go ]; do sleep .1; done; echo ended; exit 7"
    client = place.start(*place.up_words(name, "--", "sh", "-c", script, site=site, nodes=2))
    assert client.process.stdout.readline() == "begun\n"
    status = place.status(name)
    for look in (["usage", name], ["logs", name, "--workers"], ["status", status["job"]]):
        place.launcher(*look)
    for nodes in (3, 1):
        place.launcher("scale", name, "--nodes", nodes)
    eventually(lambda: place.nodes_held(name) == 1)
    place.write(f"{name}.go", "")
    done = client.finish()
    assert (done.returncode, done.stdout) == (7, "ended\n")
    eventually(lambda: "finished" in place.run("ls", f"{status['folder']}/attempts/1").stdout)

    def can_be_listed():
        """Fails on a name that is remembered as missing, and for a moment on a deleted one."""
        complaints = place.run("ls", "-lR", status["folder"], code=None).stderr
        print(complaints, end="")
        return not complaints

    eventually(can_be_listed, 20)


def test_output_and_exit_code_do_not_wait_for_squeue(slurm, name):
    never = (
        f"until [ -e {slurm.work}/{name}.go ]; do sleep .2; done; : >{slurm.work}/{name}.answered"
    )
    with slurm.wrapping_all(["squeue"], never) as env:
        done = slurm.up(name, "--", "sh", "-c", "echo early; exit 7", env=env, code=7)
    assert done.stdout == "early\n"
    assert not (slurm.work / f"{name}.answered").exists()
    slurm.write(f"{name}.go", "")


@pytest.mark.parametrize("words", ["Message receive failure", "words that are new to launcher"])
def test_a_job_that_sbatch_took_is_found_whatever_it_said(slurm, name, words):
    lose = f'real "$@" >/dev/null; echo "sbatch: error: {words}" >&2; exit 1'
    with slurm.wrapping_all(["sbatch"], lose) as env:
        slurm.up(name, "--detach", site=slurm.profile(HELD), env=env)
    assert slurm.run("squeue", "-ho", "%i").stdout.split() == [slurm.status(name)["job"]]


@pytest.mark.parametrize("failures", [1, 1000])
def test_when_sbatch_and_squeue_both_time_out_it_looks_again(slurm, name, failures):
    calls = slurm.write(f"{name}.calls", "")
    script = f"""case $0 in
*/sbatch) real "$@" >/dev/null ;;
*) echo >>{calls}; (($(wc -l <{calls}) > {failures})) && {{ real "$@"; exit; }} ;;
esac
echo "Socket timed out on send/recv operation" >&2; exit 1"""
    site = slurm.profile(f'lost_timeout = "3s"\n{HELD}')
    with slurm.wrapping_all(["sbatch", "squeue"], script) as env:
        done = slurm.up(name, "--detach", site=site, env=env, code=0 if failures == 1 else 125)
    assert (f"so {name} may be running" in done.stderr) == (failures > 1)
    assert slurm.run("squeue", "-ho", "%i").stdout.split() == [slurm.status(name)["job"]]


def test_a_detached_job_whose_dependency_cannot_be_met_is_withdrawn_at_the_next_look(slurm, name):
    failed = slurm.in_job(f"until [ -e {slurm.work}/{name}.go ]; do sleep .1; done; exit 1")
    slurm.up(name, "--detach", site=slurm.profile(f'[slurm]\ndirectives = ["-d afterok:{failed}"]'))
    slurm.write(f"{name}.go", "")
    ending = eventually(lambda: slurm.status(name)["ending"])
    assert (ending["cause"], slurm.nodes_held(name)) == ("request", 0)
    assert "DependencyNeverSatisfied" in ending["message"]
