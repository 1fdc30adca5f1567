"""Pods take edits, packages and whole environments, and none is replaced."""

import json
import shutil

import pytest
from update_suite import (
    Demo,
    go_through_rounds,
    survive_a_broken_environment,
    tasks_see_each_change,
)


@pytest.mark.extended(10)
@pytest.mark.parametrize("rounds", [1, 10])
def test_the_pods_and_their_files_outlast_every_update(openshift, name, offline_builds, rounds):
    demo = Demo(openshift, name, offline_builds)
    demo.up()
    worker = demo.status()["nodes"][1]["name"]
    demo.exec("sh", "-c", "echo kept >on-worker; echo 1 >data/1", flags=["--node", worker])
    demo.write({"data/1": "another"})
    assert f"data/1 on {worker}" in demo.exec("true", code=125).stderr
    (demo.folder / "data/1").unlink()
    demo.exec("rm", "data/1", flags=["--node", worker])

    go_through_rounds(demo, rounds)
    demo.set_package("tinyplus", "1")
    demo.launcher("update", name)
    demo.launcher("scale", name, "--nodes", 3)
    assert demo.seen("--no-sync") == [demo.expected()] * 3
    before = demo.expected()
    for node in (worker, demo.status()["nodes"][0]["name"]):
        survive_a_broken_environment(demo, node, before)
    demo.launcher("down", name)
    pulled = demo.launcher("pull", name).stdout.split()
    assert pulled == [f"results/{name}/workdir/on-worker"]
    openshift.assert_clean()
    shutil.rmtree(demo.folder)


@pytest.mark.extended
def test_tasks_in_every_pod_see_each_change_and_a_job_runs_on_a_worker(
    openshift, name, offline_builds
):
    demo = Demo(openshift, name, offline_builds, real=True)
    demo.up()
    tasks_see_each_change(demo)
    for job in ("a", "b"):
        words = ["--cpus", 2, "--submission-id", job, "--detach", "--", "sh", "-c"]
        demo.launcher("submit", name, *words, "echo $LAUNCHER_NODE_NAME; sleep 8")
    live = {demo.launcher("job", "logs", job, "--name", name, "-f").stdout for job in "ab"}
    assert len({text.split()[-1] for text in live}) == 2
    demo.launcher("down", name)
    jobs = json.loads(demo.launcher("job", "ls", name, "--json").stdout)
    assert [job["state"] for job in jobs] == ["succeeded"] * 2
    assert {demo.launcher("job", "logs", job, "--name", name).stdout for job in "ab"} == live
    shutil.rmtree(demo.folder)


def test_a_job_that_kueue_holds_back_takes_an_update_by_name(openshift, name, offline_builds):
    bed = openshift.bed
    demo = Demo(openshift, name, offline_builds)
    with bed.default_queue(admits=False):
        demo.up("--detach", "--", "sh", "-c", "python look.py; sleep 5")
    before = bed.get(f"raycluster/{name}")["metadata"]["uid"]
    assert "only by name" in demo.launcher("update", code=125).stderr
    demo.set_package("tiny", "1")
    for text in ("second", "third"):
        demo.edit(text)
        assert "keeps its place" in demo.launcher("update", name).stderr
    assert demo.status()["deployed"]["differs"] == []
    assert bed.get(f"raycluster/{name}")["metadata"]["uid"] == before
    secrets = bed.kubectl("get", "secrets", f"--selector=launcher/cluster={name}", "-oname")
    assert len(secrets.stdout.split()) == 4  # the head's token, the keys, the plan and the folder
    expected = demo.expected()
    demo.edit("too late")
    bed.kubectl("patch", f"raycluster/{name}", "--type=merge", '--patch={"spec":{"suspend":false}}')
    assert "keeps" in demo.launcher("update", name, code=125).stderr
    assert json.loads(demo.launcher("wait", name).stdout) == expected
    demo.launcher("down", name)
    openshift.assert_clean()
    shutil.rmtree(demo.folder)
