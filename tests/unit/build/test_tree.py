"""The listing of an installed tree, and the packages that its files belong to."""

import json

from launcher.build.pip.overlaps import Owner, contested
from launcher.build.tree.packages import Ownership, walk

LIBRARY = "lib/python3.12/site-packages"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_tree_is_listed_by_name_and_no_link_is_followed(tmp_path):
    write(tmp_path, {"a/z": "", "a.txt": "", "B": ""})
    (tmp_path / "a/empty").mkdir()
    (tmp_path / "link").symlink_to("a")
    assert [name for name, _ in walk(tmp_path)] == ["B", "a", "a/empty", "a/z", "a.txt", "link"]
    leaves = [name for name, _ in walk(tmp_path, leaves_only=True)]
    assert leaves == ["B", "a/empty", "a/z", "a.txt", "link"]


def test_a_conda_packages_own_record_is_not_pips_and_a_shared_file_is_contested(tmp_path):
    shared = f"{LIBRARY}/shared.py"
    condas_files = {
        shared: "",
        f"{LIBRARY}/one-1.dist-info/INSTALLER": "conda",
        f"{LIBRARY}/one-1.dist-info/RECORD": "shared.py,,\n",
    }
    condas_record = json.dumps({"name": "one", "files": list(condas_files)})
    pips_record = f"{LIBRARY}/Two_B-1.dist-info/RECORD"
    write(tmp_path, condas_files)
    write(tmp_path, {"conda-meta/one-1-0.json": condas_record, pips_record: "shared.py,,\n"})

    owned = {package.name: set(package.files) for package in Ownership(tmp_path).packages()}
    assert owned == {
        "conda: one": {*condas_files, "conda-meta/one-1-0.json"} - {shared},
        "pip: two-b": {shared, pips_record},
    }
    assert contested(tmp_path) == {shared: {Owner("conda", "one"): "", Owner("pip", "two-b"): ""}}
