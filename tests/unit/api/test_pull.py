"""`pull` delivers only what a file held, and keeps the runs of a name apart."""

import itertools
import threading

import pytest
from stored_runs import store_run

import launcher
from launcher.hosts import HERE
from launcher.lifecycle import download
from launcher.lifecycle.download import Download

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(download, "_PAUSES", (0, 0))


def test_200_pulls_of_a_file_that_is_rewritten_deliver_only_what_it_held(tmp_path):
    source, target = tmp_path / "checkpoint", tmp_path / "pulled"
    is_done = threading.Event()

    def rewrite():
        for number in itertools.cycle(range(1, 256)):
            source.write_bytes(bytes([number]) * SIZE)
            if is_done.wait(0.2 if number % 25 == 0 else 0):
                return

    source.touch()
    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        for _ in range(200):
            failed = download.download(HERE, [Download(source, SIZE, target)], lambda _: None)
            assert target.exists() != bool(failed)
            data = b"" if failed else target.read_bytes()
            assert not data or (data[0] and data.count(data[0]) == len(data))
            target.unlink(missing_ok=True)
    finally:
        is_done.set()
        writer.join()


@pytest.mark.parametrize("changes", [1, 2])
def test_a_file_that_changes_is_read_again_or_named(tmp_path, monkeypatch, changes):
    output = store_run("train") / "output"
    for name in ("model", "steady"):
        (output / name).write_text("old")
    versions = iter(range(changes))
    unpack = download._unpack

    def unpack_and_change(*arguments):
        unpack(*arguments)
        for version in itertools.islice(versions, 1):
            (output / "model").write_text(f"ne{version}")

    monkeypatch.setattr(download, "_unpack", unpack_and_change)
    if changes == 1:
        launcher.get("train").pull()
        assert (tmp_path / "results/train/model").read_text() == "ne0"
        return
    with pytest.raises(launcher.ClusterError) as raised:
        launcher.get("train").pull()
    assert "model kept changing" in raised.value.detail
    left = {file.name for file in (tmp_path / "results/train").iterdir()}
    assert left == {"steady", ".launcherignore", ".launcher-runs"}


def test_a_second_run_moves_the_first_aside_and_is_refused_its_named_folder(tmp_path):
    (store_run("train", 1) / "output/best.pt").write_text("1")
    launcher.get("train").pull()
    launcher.get("train").pull(output="mine")
    (store_run("train", 2) / "output/metrics").write_text("2")
    for _ in range(2):
        launcher.get("train").pull()
    pulled = {str(file.relative_to(tmp_path)) for file in tmp_path.glob("results/*/[!.]*")}
    assert pulled == {"results/train-run1/best.pt", "results/train/metrics"}
    assert launcher.get("train/1").pull() == []
    with pytest.raises(launcher.ClusterError, match="another run of train"):
        launcher.get("train").pull(output="mine", overwrite=True)


def test_a_folder_that_an_earlier_release_pulled_to_is_not_added_to(tmp_path):
    (tmp_path / "results/train").mkdir(parents=True)
    (tmp_path / "results/train/best.pt").touch()
    (store_run("train", 2) / "output/metrics").touch()
    launcher.get("train").pull()
    pulled = {str(file.relative_to(tmp_path)) for file in tmp_path.glob("results/*/[!.]*")}
    assert pulled == {"results/train-earlier/best.pt", "results/train/metrics"}
