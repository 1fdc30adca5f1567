"""`rm`, on records that never ran. The tests of clusters cover ssh and Kubernetes."""

import json
import os
import shutil

import pytest
from helpers import AS_USER, USER_ID, needs, output_of
from stored_runs import HOUR, store_run

import launcher
from launcher.state.folder_store import FolderStore, next_cluster_folder
from launcher.util import paths

DAY = 24 * HOUR


def listed():
    return [f"{cluster.name}/{cluster.run}" for cluster in launcher.ls(earlier=True)]


def test_it_lists_the_results_and_asks_and_a_number_is_not_used_again(cli):
    store_run("train", 1)
    folder = store_run("train", 2)
    (folder / "output/model\x1b.pt").write_bytes(bytes(2048))
    assert "train has several runs: train/1, train/2" in cli("rm", "train", "-y", code=125).stderr
    said = cli("rm", "train/2", code=125, input="y\n").stderr
    assert "2K: model\\x1b.pt" in said
    assert "no terminal to ask on\n  try: --yes" in said
    assert launcher.rm("train/2", confirm=lambda runs: False) == []
    assert listed() == ["train/1", "train/2"]

    (run,) = json.loads(cli("rm", "train/2", "--yes", "--json").stdout)
    assert (run["reference"], run["results"], run["size"]) == ("train/2", ["model\x1b.pt"], 2048)
    assert (listed(), os.listdir(folder)) == (["train/1"], ["removed"])
    launcher.rm("train")
    assert listed() == []
    assert next_cluster_folder(FolderStore(folder).site_root, "train").name == "3"


def test_one_name_that_cannot_go_keeps_them_all():
    store_run("done")
    store_run("elsewhere", code=None)
    with pytest.raises(launcher.ClusterError, match="elsewhere: it is not known to have ended"):
        launcher.rm(["done", "elsewhere"])
    with pytest.raises(launcher.ClusterError, match="there is no cluster 'typo'"):
        launcher.rm(["done", "typo"])
    with pytest.raises(launcher.ConfigError, match="which runs"):
        launcher.rm([])
    assert len(listed()) == 2


@pytest.mark.parametrize(("key", "inside"), [("after", ""), ("workdir", "output")])
def test_a_run_stays_while_a_live_one_needs_its_folder(key, inside):
    first = store_run("first")
    store_run("second", code=None, **{key: str(first / inside)})
    with pytest.raises(launcher.ClusterError, match="first: second is live, and needs its folder"):
        launcher.rm("first")


def test_age_counts_from_the_end_and_what_cannot_go_is_passed_over(caplog):
    store_run("train", 1, age=40 * DAY)
    store_run("train", 2, age=39 * DAY, used=20 * DAY)
    store_run("other", age=38 * DAY)
    store_run("elsewhere", age=37 * DAY, code=None)
    assert [run.reference for run in launcher.rm("train", older_than="30d")] == ["train/1"]
    assert [run.reference for run in launcher.rm(older_than="30d")] == ["other/1"]
    assert listed() == ["train/2", "elsewhere/1"]
    assert "skipped elsewhere: it is not known to have ended" in caplog.text


def test_it_follows_no_link_and_leaves_the_working_folder(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/data").write_text("mine")
    folder = store_run("train", workdir=str(tmp_path / "own"))
    (folder / "output/link").symlink_to(tmp_path / "own")
    assert launcher.rm("train")[0].results == ()
    assert os.listdir(tmp_path / "own") == ["data"]

    moved = store_run("moved")
    moved.symlink_to(shutil.move(moved, tmp_path / "elsewhere"))
    with pytest.raises(launcher.ClusterError, match="is behind a link"):
        launcher.rm("moved")
    assert (tmp_path / "elsewhere/plan.json").exists()


def test_gc_finishes_a_removal_that_was_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = store_run("train")
    (folder / "plan.json").rename(folder / "removed")
    assert listed() == []
    launcher.gc()
    assert os.listdir(folder) == ["removed"]


def test_only_its_owner_empties_a_folder_even_with_no_inode_left_and_locked_subfolders():
    needs("unshare", "mount", root=True)
    script = f"""mount -t tmpfs -o nr_inodes=9 none /mnt; mkdir -p /mnt/a/1/locked; cd /mnt/a/1
touch plan.json locked/file $(seq 9) 2>/dev/null; chown -R {USER_ID} .; chmod 0 locked
bash -c "$0" - "$PWD" 2>&1; "$@" bash -c "$0" - "$PWD" && ls -A"""
    remove = (paths.shipped("scripts") / "site/remove.sh").read_text()
    said = output_of("unshare", "-m", "bash", "-c", script, remove, *AS_USER)
    assert said == "/mnt/a/1 belongs to another user\nremoved\n"
