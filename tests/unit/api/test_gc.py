import os
import shutil
import time

import pytest
from helpers import TESTS, needs, output_of

import launcher
from launcher.util import paths

LIVE, ENDED, UNUSED, FRESH = (digit * 64 for digit in "1234")


def age(folder, days):
    then = time.time() - days * 86400
    for path in [folder, *folder.rglob("*")]:
        os.utime(path, (then, then))


def write(path, text="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A site last used a month ago, with one cluster that is live on another host."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path / "launcher.toml", 'site = "own.toml"')
    (tmp_path / "shm").mkdir()
    write(tmp_path / "own.toml", f'extends = "local"\nramdisk = ["{tmp_path}/shm"]\ndisk = []')
    root = paths.state_dir() / "local"
    for name, artifact in (("live", LIVE), ("ended", ENDED)):
        folder = shutil.copytree(
            TESTS / "formats/v1/clusters/sample/1", root / f"clusters/{name}/1"
        )
        write(folder / "plan.json", (folder / "plan.json").read_text().replace("sample", name))
        write(folder / "runtime/node.env", f"sha256={artifact}\n")
        for file in ("output/result", "attempts/1/nodes/0/spill/object", "attempts/1/variables.sh"):
            write(folder / file)
    for sign in ("finished", "outcome"):
        (root / "clusters/live/1/attempts/1" / sign).unlink()
    for file in (LIVE, ENDED, UNUSED, f".{FRESH}.upload"):
        write(root / "artifacts" / file)
    write(root / "clusters/cut/.draft-abcdef/secrets.json")
    write(root / "data/model")
    age(root, 30)
    write(root / "artifacts" / FRESH)
    return root


def files_in(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def test_it_clears_the_old_and_the_unfinished_and_nothing_in_use_or_of_the_users(root):
    launcher.list_statuses()  # an earlier release recorded the end, and left the secrets
    for name in ("live", "ended"):
        write(root / f"clusters/{name}/1/secrets.json")
    before = files_in(root)
    planned = launcher.gc(dry_run=True)
    assert files_in(root) >= before
    assert launcher.gc() == planned
    assert before - files_in(root) == {
        f"artifacts/{ENDED}",
        f"artifacts/{UNUSED}",
        f"artifacts/.{FRESH}.upload",
        "clusters/cut/.draft-abcdef/secrets.json",
        "clusters/ended/1/attempts/1/nodes/0/spill/object",
        "clusters/ended/1/attempts/1/variables.sh",
        "clusters/ended/1/secrets.json",
    }
    assert launcher.gc() == []


def test_an_artifact_that_was_used_lately_stays(root):
    assert not [each for each in launcher.gc(older_than="31d") if each.kind == "artifact"]


def test_an_upload_that_has_stopped_goes_as_soon_as_the_user_says(root):
    upload = write(root / "pieces/.cut.upload")
    os.utime(upload, (time.time() - 5,) * 2)
    launcher.gc()
    assert upload.exists()
    launcher.gc(older_than="1s")
    assert not upload.exists()


def test_an_artifact_that_a_killed_gc_had_set_aside_comes_back(root):
    (root / "artifacts" / LIVE).rename(root / f"artifacts/.{LIVE}.going")
    launcher.gc()
    assert (root / "artifacts" / LIVE).exists()


def test_this_machines_dead_node_folders_and_old_builds(root, tmp_path, cli):
    dead = write(tmp_path / "shm/launcher-abcdef/owner").parent
    old, new = (write(tmp_path / f"cache/launcher/builds/{key}/a.sif").parent for key in "ab")
    age(old, 30)
    assert str(old) in cli("gc", "--dry-run").stdout
    done = cli("gc")
    assert [path.exists() for path in (dead, old, new)] == [False, False, True]
    assert str(dead) in done.stdout
    assert "Nothing to clear" in cli("gc").stderr


def test_pieces_are_freed_where_no_inode_is_left(tmp_path):
    needs("unshare", "mount", root=True)
    script = f"""mount -t tmpfs -o nr_inodes=20 none {tmp_path}; cd {tmp_path}
mkdir pieces artifacts; echo {LIVE} >artifacts/a.json; echo >pieces/{LIVE}
for name in $(seq -f %064g 30); do echo >pieces/$name; done 2>/dev/null
touch -d '2 days ago' pieces/*
bash -c "$0" gc {tmp_path} 86400 ''; echo; find . -type f"""
    gc = paths.shell_code("site/snapshot.sh", "site/thinning.sh", "site/gc.sh")
    said, *left = output_of("unshare", "-m", "bash", "-c", script, gc).splitlines()
    assert said.startswith("pieces ")
    assert sorted(left) == ["./artifacts/a.json", f"./pieces/{LIVE}"]
