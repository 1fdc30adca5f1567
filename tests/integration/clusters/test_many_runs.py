"""Several runs of one name, and several clusters at once, on real schedulers and over ssh."""

import json
import re
import shutil

import pytest

# The stub has no workers, so this writes what one of them and Ray Tune would.
LIKE_TUNE = """echo "trial $0" >"$RAY_TMPDIR/ray/session_latest/logs/worker-ab-01000000-7.out"
mkdir -p ~/ray_results/run$0 && echo $0 >~/ray_results/run$0/tuner.pkl
echo "run $0"; exit $0"""


@pytest.mark.stub_ray
def test_a_laptop_reaches_an_earlier_run_by_number_and_job_id(slurm, laptop, name):
    laptop.up(name, "--detach", "--", "sh", "-c", LIKE_TUNE, 3)
    slurm.launcher("wait", name, "--site", slurm.site, code=3)
    laptop.up(name, "--detach", "--", "sh", "-c", LIKE_TUNE, 0)
    # That `up` saw the first run's end, so the laptop needs no login to know of it.
    live_runs = "import launcher; print(*launcher.cluster_names(live=True, runs=True))"
    live = laptop.run("python", "-c", live_runs).stdout.split()
    assert [run for run in live if run.startswith(name)] == [f"{name}/2"]
    assert laptop.launcher("wait", name, f"{name}/1", code=3).stdout == "run 0\nrun 3\n"
    first, second = json.loads(laptop.launcher("ls", name, "--json").stdout)
    assert (first["reference"], second["reference"], second["run"]) == (f"{name}/1", name, 2)
    at_the_site = slurm.launcher("status", first["job"], "--site", slurm.site, "--json")
    assert first["time_used"] == json.loads(at_the_site.stdout)["time_used"] is not None

    node = first["nodes"][0]["name"]
    printed = laptop.launcher("logs", first["job"], "--node", node, "--workers").stdout
    assert printed == f"==> {node}, pid 7, stdout <==\ntrial 3\n"
    new_laptop = {"XDG_STATE_HOME": laptop.home / name}
    place = ["--site", laptop.site, "--ssh", "site"]
    assert laptop.launcher("logs", first["job"], *place, env=new_laptop).stdout == "run 3\n"

    said = laptop.launcher("pull", f"{name}/1").stderr
    laptop.launcher(*re.search(r"try: launcher (.*)", said)[1].split())
    pulled = laptop.work / f"results/{name}-run1"
    assert [str(file.relative_to(pulled)) for file in pulled.rglob("*.pkl")] == ["run3/tuner.pkl"]
    shutil.rmtree(laptop.work / "results")

    laptop.launcher("rm", f"{name}/2", first["job"], "--yes")
    assert name not in laptop.launcher("ls", "--all", *place).stdout
    assert name not in slurm.launcher("ls", "--all", "--site", slurm.site).stdout
    assert slurm.empty_home() == ["ray_results"]


@pytest.mark.stub_ray
def test_an_env_file_reaches_the_nodes_and_no_file_at_the_site_keeps_it(slurm, laptop, name):
    secret = f"secret-of-{name}"
    files = [laptop.write(f"{name}.env", f"KEY={secret}"), laptop.write("later.env", "")]
    try:
        later = {"LAUNCHER_ENV_FILES": "later.env"}
        laptop.up(name, "--env-file", files[0].name)
        files[1].write_text(f"LATER={secret}")
        look = ["sh", "-c", 'echo "$KEY" | rev; ls *.env; touch made']
        said = laptop.launcher("exec", name, "--", *look, env=later).stdout
        assert said == f"{secret[::-1]}\n"
    finally:
        for file in files:
            file.unlink()
    assert "it is running" in laptop.launcher("rm", name, "--yes", code=125).stderr
    folder = laptop.status(name)["folder"]
    laptop.launcher("down", name)
    slurm.run("grep", "-rq", secret, folder, code=1)
    assert "workdir/made" in laptop.launcher("rm", name, "--yes").stderr
    assert slurm.run("ls", "-A", folder).stdout == "removed\n"


@pytest.mark.stub_ray
def test_down_all_asks_first_and_a_pbs_job_id_needs_no_server(pbs, name):
    pbs.up(f"{name}-a", "--detach")
    pbs.up(f"{name}-b", "--detach")
    number = pbs.status(f"{name}-a")["job"].partition(".")[0]

    def answering(answer, code):
        words = ["python", "jobs/at_terminal.py", answer, "launcher", "down", "--all"]
        return pbs.run(*words, code=code).stdout

    assert "Stop 2 clusters?" in answering("n", code=125)
    live = pbs.status(number)
    assert (live["name"], live["ending"]) == (f"{name}-a", None)
    assert sorted(re.findall(rf"{name}-(.) stopped", answering("y", code=0))) == ["a", "b"]
    assert "No cluster is live" in pbs.launcher("down", "--all").stderr
    pbs.assert_clean()


@pytest.mark.extended
def test_the_logs_of_real_workers_can_be_followed_and_outlive_the_cluster(slurm, name):
    slurm.up(name, nodes=2)
    worker = slurm.status(name)["nodes"][1]["name"]
    follower = slurm.start("logs", name, "--node", worker, "--workers", "--follow")
    slurm.launcher("exec", name, "--", "python", "jobs/chatty_tasks.py")
    lines = iter(follower.process.stdout.readline, "")
    assert f"a task printed this on {worker}\n" in lines
    slurm.launcher("down", name)
    assert follower.finish().returncode == 0
    printed = slurm.launcher("logs", name, "--workers").stdout
    assert printed.count("a task printed this") == printed.count("a task complained") == 2
    assert slurm.empty_home() == ["ray_results"]
