"""`gc` takes out of an ended run's copy of the working folder what its pieces hold."""

import os
import shutil

import pytest
from helpers import eventually
from stored_runs import store_run

import launcher
from launcher.hosts import HERE, transfer
from launcher.staging.snapshot import Snapshot
from launcher.util import paths

ODD_NAMES = ["-rf", "a b/*", os.fsdecode(b"not utf-8 \xff"), "back\\slash", "new\nline"]
FILES = ["train.py", "pkg/deep/model.py", "conf/base.yaml", "conf/lr.yaml", "old.txt", *ODD_NAMES]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Makes the folder of an ended run that has a copy of a small project."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "launcher.toml").write_text('site = "own.toml"')
    (tmp_path / "own.toml").write_text('extends = "local"\nramdisk = []\ndisk = []')
    project = tmp_path / "project"
    for name in FILES:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(os.fsencode(name))
    (project / "link.yaml").symlink_to("conf/base.yaml")
    root = paths.state_dir() / "local"

    def make(name="train", **options):
        folder = root / "clusters" / name / "1"
        store_run(name, snapshot=True, workdir=str(folder / "workdir"), **options)
        sent = root / "sent"
        transfer.install(HERE, sent, {}, None, Snapshot(project, 1 << 20).send(HERE, root))
        for each in sent.glob("workdir*"):
            each.rename(folder / each.name)
        shutil.rmtree(sent)
        mark = (folder / "workdir.taken").stat().st_mtime_ns
        eventually(lambda: folder.touch() or folder.stat().st_mtime_ns > mark)
        return folder

    return make


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_what_was_sent_goes_and_pull_still_delivers_it(run, tmp_path):
    folder = run()
    copy = folder / "workdir"
    (copy / "conf/lr.yaml").write_text("changed")
    (copy / "made.txt").write_text("made")
    (copy / "old.txt").unlink()
    (folder / "output/script").symlink_to(copy / "train.py")
    before = files_in(copy)
    planned = launcher.gc(dry_run=True)
    assert files_in(copy) == before
    assert launcher.gc(older_than="1s") == planned
    assert [each.kind for each in planned] == ["copy"]
    assert files_in(copy) == {"conf/lr.yaml", "made.txt", "train.py", *ODD_NAMES[-2:]}
    assert not (copy / "pkg").exists()
    assert launcher.gc(older_than="1s") == []

    cluster = launcher.get("train")
    cluster.pull(output="results")
    assert files_in(tmp_path / "results") >= {"script", "workdir/made.txt", "workdir/conf/lr.yaml"}
    assert "workdir/pkg/deep/model.py" not in files_in(tmp_path / "results")
    cluster.pull([str(copy)], "whole")
    whole = tmp_path / "whole/workdir"
    assert files_in(whole) == before
    assert (whole / "conf/lr.yaml").read_text() == "changed"
    cluster.pull(["pkg", "link.yaml"], "some")
    assert (tmp_path / "some/pkg/deep/model.py").read_text() == "pkg/deep/model.py"
    assert (tmp_path / "some/link.yaml").read_text() == "conf/base.yaml"


def test_a_file_with_other_bytes_stays_even_if_it_seems_as_old_as_the_copy(run):
    folder = run()
    (folder / "workdir/train.py").write_text("TRAIN.PY")
    (folder / "workdir.taken").touch()
    launcher.gc()
    assert files_in(folder / "workdir") == {"train.py", *ODD_NAMES[-2:]}


@pytest.mark.parametrize("obstacle", ["a damaged piece", "it is live", "a live run follows it"])
def test_the_copy_stays_whole(run, obstacle):
    folder = run(code=None if obstacle == "it is live" else 0)
    if obstacle == "a damaged piece":
        piece = (folder / "workdir.pieces").read_text().split()[-1]
        (folder.parents[2] / "pieces" / piece).write_text("damaged")
    if obstacle == "a live run follows it":
        store_run("next", code=None, after=str(folder))
    assert launcher.gc() == []
    assert files_in(folder / "workdir") == {*FILES, "link.yaml"}


def test_the_pieces_stay_until_rm_and_their_loss_is_named(run):
    first = run("first")
    run("second")
    pieces = first.parents[2] / "pieces"
    for piece in pieces.iterdir():
        os.utime(piece, (0, 0))
    assert {each.kind for each in launcher.gc()} == {"copy"}
    launcher.rm("first")
    assert launcher.gc() == []
    next(pieces.iterdir()).unlink()
    with pytest.raises(launcher.ClusterError, match="the site has since lost some"):
        launcher.get("second").pull(["train.py"])
    launcher.rm("second")
    launcher.gc()
    assert os.listdir(pieces) == []
