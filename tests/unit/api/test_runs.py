"""Earlier runs of a name, job ids, and several clusters at once, on records that never ran."""

import io
import json
import re
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import SAMPLES, set_time, store_bookmarks, store_run

import launcher
from launcher.lifecycle import cluster_index
from launcher.lifecycle.references import Reference
from launcher.state.folder_store import FolderStore
from launcher.util import paths

NAMES = st.builds(str.__add__, st.sampled_from("aZ07"), st.text("aZ07_.-", max_size=39))


def output_of(reference):
    output = io.BytesIO()
    launcher.get(reference).logs(output)
    return output.getvalue().decode()


@given(NAMES, st.integers(0, 10**8))
def test_every_name_and_numbered_name_is_read_back(name, run):
    assert Reference.parse(name).name == name
    assert Reference.parse(f"{name}/{run}") == Reference(name=name, run=run)


@given(st.text("ab1./*-\n ٣", max_size=8))
def test_no_reference_can_reach_outside_the_folder_of_its_name(text):
    try:
        name = Reference.parse(text).name
    except launcher.ConfigError as error:
        assert "cannot name a cluster" in error.message
    else:
        assert re.fullmatch(r"[ab1][ab1.-]*", name)


def test_a_name_is_its_latest_run_and_each_run_has_its_number():
    for run in (1, 2, 10):
        store_run("train", run)
    assert output_of("train") == output_of("train/10") == "output of train/10\n"
    assert output_of("train/2") == "output of train/2\n"
    assert [cluster.run for cluster in launcher.ls()] == [10]
    listed = launcher.list_statuses(earlier=True)
    assert [each.reference for each in listed] == ["train/1", "train/2", "train"]
    with pytest.raises(launcher.ClusterError, match="no run 3\n  its latest run is train/10"):
        launcher.get("train/3")
    with pytest.raises(launcher.ClusterError, match="no cluster 'trian'\n  try: train"):
        launcher.get("trian/1")


def test_advice_about_an_earlier_run_names_that_run():
    (store_run("train", 1) / "attempts/1/outcome").write_text("failed 125 staging 0\nno room\n")
    store_run("train", 2)
    with pytest.raises(launcher.ClusterError, match="log: launcher logs train/1 --node local-0"):
        launcher.get("train/1").wait()


def test_a_job_id_finds_its_run_whichever_of_its_jobs_that_is():
    folder = store_run("train", 1, job="41.server")
    (folder / "added/1").mkdir(parents=True)
    (folder / "added/1/allocation.id").write_text("43.server train.0-1\n")
    store_run("train", 2, job="410.server")
    for job in ("41", "41.server", "43"):
        assert launcher.get(job).reference == "train/1"
    assert launcher.get("410").reference == "train"
    with pytest.raises(launcher.ClusterError, match="none has that job id"):
        launcher.get("4")


def test_a_name_wins_over_a_job_id():
    store_run("train", job="41")
    store_run("41", job="42")
    assert launcher.get("41").name == "41"


def test_an_ambiguous_job_id_or_number_lists_the_candidates(tmp_path):
    store_run("train", job="41")
    elsewhere = store_run("train", job="41", root=tmp_path, site="slurm", age=5)
    cluster_index.remember(FolderStore(elsewhere))
    for reference in ("41", "train/1"):
        with pytest.raises(launcher.ClusterError) as caught:
            launcher.get(reference)
        assert re.findall(r"train/1 on (\w+)", caught.value.detail) == ["local", "slurm"]
        assert launcher.get(reference, "local").status().site == "local"


def test_bookmarks_of_the_first_release_are_found_by_job_and_number_with_no_login():
    store_bookmarks()
    statuses = launcher.list_statuses()
    assert len(statuses) == 2
    for status in statuses:
        assert status.time_used is None
        assert launcher.get(status.job).name == status.name
        assert launcher.get(f"{status.name}/1").name == status.name


def test_a_bookmark_whose_folder_has_been_used_again_is_left_out():
    file = store_bookmarks()["hawk"]
    stale = json.loads(file.read_text())
    stale["plan"] |= {"job_name": "stale.0", "created": "2020-01-01T00:00:00+00:00"}
    file.with_name("stale.json").write_text(json.dumps(stale | {"final": None}))
    assert [each.state for each in launcher.list_statuses(earlier=True)] == ["succeeded"] * 2


def test_time_used_adds_up_the_attempts():
    shutil.copytree(SAMPLES / "restarted", paths.state_dir() / "local/clusters")
    attempts = paths.state_dir() / "local/clusters/grown/1/attempts"
    times = {"1/started": 1000, "1/finished": 1060, "2/started": 5000, "2/finished": 5007}
    for file, moment in times.items():
        set_time(attempts / file, moment)
    assert launcher.get("grown").status().time_used == 67


def test_a_killed_job_ran_until_its_last_write_and_not_until_somebody_looked():
    attempt = store_run("killed", code=None) / "attempts/1"
    set_time(attempt / "stdout", (attempt / "started").stat().st_mtime + 30)
    ending = {"state": "failed", "cause": "failure", "exit_code": 125, "message": "was killed"}
    (attempt / "ended.json").write_text(json.dumps(ending))
    assert launcher.get("killed").status().time_used == 30


def test_get_all_reports_every_bad_name_and_returns_each_cluster_once():
    store_run("a", job="7")
    store_run("b")
    assert [each.name for each in launcher.get_all(["b", "a", "a/1", "7"])] == ["b", "a"]
    with pytest.raises(launcher.ClusterError, match="2 of the 3 names") as caught:
        launcher.get_all(["c", "a", "*"])
    assert "there is no cluster 'c'" in caught.value.detail
    assert "'*' cannot name a cluster" in caught.value.detail


def test_a_cluster_that_cannot_be_stopped_does_not_keep_the_others_running(caplog):
    file = store_bookmarks()["hawk"]
    entry = json.loads(file.read_text())
    file.write_text(json.dumps(entry | {"final": None}))
    store_run("a", age=10**9)  # the oldest, so it comes after the failure
    caplog.set_level("INFO", "launcher")
    with pytest.raises(launcher.ClusterError, match="1 of the 2 clusters") as caught:
        launcher.down_all(launcher.get_all(["a", entry["plan"]["name"]]))
    assert caught.value.detail.startswith(entry["plan"]["name"])
    assert "a succeeded" in caplog.text


def test_pull_keeps_runs_apart_and_mentions_what_tune_wrote_meanwhile(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for run in (1, 2):
        folder = store_run("train", run)
        (folder / "output/model").write_text(str(run))
        file = tmp_path / f"ray_results/it's run {run}/tuner.pkl"
        file.parent.mkdir(parents=True)
        file.touch()
        set_time(file, (folder / "attempts/1/started").stat().st_mtime + 10)
    launcher.get("train/1").pull()
    assert "run 2" not in caplog.text
    assert f"launcher pull train/1 --path '{tmp_path}/ray_results/it'\"'\"'s run 1'" in caplog.text
    caplog.clear()
    shutil.rmtree(tmp_path / "ray_results/it's run 2")
    launcher.get("train").pull()
    assert "ray_results" not in caplog.text
    assert (tmp_path / "results/train-run1/model").read_text() == "1"
    assert (tmp_path / "results/train/model").read_text() == "2"


def test_the_hint_of_pull_fetches_the_runs_own_experiments_and_no_older_one(
    tmp_path, monkeypatch, caplog, cli
):
    monkeypatch.setenv("HOME", str(tmp_path))
    started = (store_run("train") / "attempts/1/started").stat().st_mtime
    for experiment, moment in {"a": started + 1, "b": started + 2, "old": started - 1}.items():
        file = tmp_path / f"ray_results/{experiment}/tuner.pkl"
        file.parent.mkdir(parents=True)
        file.touch()
        set_time(file, moment)
    launcher.get("train").pull()
    cli(*shlex.split(re.search(r"try: launcher (.*)", caplog.text)[1]))
    pulled = (tmp_path / "results").rglob("tuner.pkl")
    assert sorted(file.parent.name for file in pulled) == ["a", "b"]


def test_the_job_of_any_attempt_finds_a_restarted_cluster():
    shutil.copytree(SAMPLES / "restarted", paths.state_dir() / "local/clusters")
    files = list((SAMPLES / "restarted").glob("grown/1/allocations/*.json"))
    assert [launcher.get(json.loads(f.read_text())["job"]).name for f in files] == ["grown"] * 2
