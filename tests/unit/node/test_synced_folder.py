"""A sync gives a folder the new tree, and never loses what somebody else has written there."""

import os
import random
import shutil

import pytest

from launcher.build.file_listing import Listing
from launcher.build.file_tree import FileTree
from launcher.node.updates.blob_store import BlobStore
from launcher.node.updates.node_copy import _clashes
from launcher.node.updates.synced_folder import SyncedFolder, write_tree

NAMES = ["a", "b.py", "c d", "é\n", os.fsdecode(b"\xff"), "-x"]


def change_at_random(folder, dice, text, outside):
    path = folder.joinpath(*dice.choices(NAMES[:3], k=dice.randrange(3)), dice.choice(NAMES))
    for each in (*reversed(path.parents), path):
        if each.is_relative_to(folder) and (each.is_symlink() or each.is_file()):
            each.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = dice.choice(["file", "file", "program", "folder", "link", "nothing"])
    if kind in ("file", "program"):
        path.write_text(f"{text} {dice.random()}")
        path.chmod(0o755 if kind == "program" else 0o644)
    elif kind == "folder":
        path.mkdir()
    elif kind == "link":
        path.symlink_to(dice.choice([outside, "nowhere"]))


def tree_of(folder, blobs=None):
    files = FileTree.of_listing(Listing(folder, 1 << 20), folder.parent / "cache")
    for name, entry in files.tree.items() if blobs else ():
        if entry.startswith(("file", "program")):
            blobs.add_file(f"{folder}/{name}")
    return files.tree


def written_there(folder):
    paths = [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]
    texts = {path: (folder / path).read_text() for path in paths if not os.path.islink(path)}
    return {path: text for path, text in texts.items() if text.startswith("there")}


@pytest.mark.parametrize("both_sides", [False, True])
def test_seeded_edits(tmp_path, both_sides):
    refusals = 0
    for seed in range(60):
        dice = random.Random(seed)
        here, there, outside = (
            tmp_path / str(seed) / name for name in ("here", "there", "outside")
        )
        here.mkdir(parents=True)
        outside.mkdir()
        blobs = BlobStore(here.with_name("blobs"))
        for _ in range(8):
            change_at_random(here, dice, "here", outside)
        write_tree(blobs, tree_of(here, blobs), there)
        synced = SyncedFolder(there, tree_of(here), blobs)
        for _ in range(5):
            for _ in range(3):
                change_at_random(here, dice, "here", outside)
            if both_sides:
                change_at_random(there, dice, "there", outside)
            results = written_there(there)
            new = tree_of(here, blobs)
            if synced.conflicts(new):
                refusals += 1
                continue
            changed = new.items() - synced.tree.items()
            synced.prepare(new)
            synced.commit()
            assert changed <= tree_of(there).items(), seed
            assert both_sides or tree_of(there) == new, seed
            assert written_there(there) == results, seed
            assert os.listdir(outside) == [], seed
    assert 0 < refusals < 300 if both_sides else refusals == 0


def test_an_edit_of_the_same_size_has_a_later_time_and_no_old_bytecode(tmp_path):
    blobs = BlobStore(tmp_path / "blobs")
    synced = SyncedFolder(tmp_path / "copy", {}, blobs)
    times = []
    for text in (b"X = 1", b"X = 2"):
        synced.prepare({"a.py": f"file {blobs.add([text])}"})
        synced.commit()
        assert not list(synced.folder.glob("__pycache__/*"))
        times.append((synced.folder / "a.py").stat().st_mtime)
        (synced.folder / "__pycache__").mkdir(exist_ok=True)
        (synced.folder / "__pycache__/a.cpython-312.pyc").touch()
    assert times[0] < times[1]


def test_a_package_that_shares_a_folder_with_the_environment_needs_a_whole_build(
    tmp_path, monkeypatch
):
    for name in ("plain/__init__.py", "spaces/one/__init__.py", "libraries/one.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    added = ["plain/more.py", "spaces/two/__init__.py", "libraries/two.so", "new/x.so", "json.py"]
    assert _clashes([*added, "bin/tool", "new-1.dist-info/RECORD"]) == [
        "json.py",
        "libraries",
        "plain",
    ]
