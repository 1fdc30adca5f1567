"""What goes into the copy of a working folder."""

import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from helpers import output_of
from hypothesis import given
from hypothesis import strategies as st

from launcher import ConfigError
from launcher.staging.snapshot import Snapshot

FILES = ["a.py", "a.log", "d/a.py", "d/b.log", "d/e/a.py", "d/e/keep.log", "e/x y"]
PATTERNS = ["*.log", "!keep.log", "/a.py", "a.py", "e/", "/e", "!e/", "d/*", "!d/e", "**/a.py"]
PATTERNS += ["d/**", "!*.py", "x y", "# a.py", "*", "!*/", "\\", "!"]


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def files_of(folder, limit=1 << 20):
    return {str(name) for name in Snapshot(folder, limit).names() if not (folder / name).is_dir()}


@given(*[st.lists(st.sampled_from(PATTERNS), max_size=4).map("\n".join)] * 2)
def test_it_holds_what_git_would_add(top, inner):
    with tempfile.TemporaryDirectory() as work:
        ignores = {".gitignore": top, "d/.gitignore": inner}
        folder = make(Path(work), dict.fromkeys(FILES, "") | ignores)
        output_of("git", "init", "-q", folder)
        listed = output_of("git", "ls-files", "-zo", "--exclude-per-directory=.gitignore", cwd=work)
        assert files_of(folder) == set(filter(None, listed.split("\0")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_an_ignore_file_as_editors_save_it(tmp_path, encoding):
    make(
        tmp_path, {".gitignore": "*.log\r\n# café\r\n.git*".encode(encoding), "a.log": "", "a": ""}
    )
    assert files_of(tmp_path) == {"a"}


def test_the_repositorys_rules_our_own_and_installed_environments(tmp_path):
    inside = {"a.log": "", "b.log": "", "c.csv": "", "env/pyvenv.cfg": "", "__pycache__/a": ""}
    make(tmp_path, {".git/HEAD": "", ".gitignore": "*.log\nscratch/", "scratch/a.log": ""})
    make(tmp_path / "project", {**inside, ".launcherignore": "!b.log\n*.csv"})
    assert files_of(tmp_path / "project") == {"b.log", ".launcherignore"}
    assert files_of(tmp_path / "scratch") == {"a.log"}


def test_links_modes_and_odd_names_survive(tmp_path):
    folder = make(tmp_path / "in", {"run.sh": "x", os.fsdecode(b"caf\xe9 \n"): "y"})
    (folder / "run.sh").chmod(0o755)
    (folder / "whole").symlink_to(folder / "run.sh")
    (folder / "data").symlink_to("/scratch/data")
    os.mkfifo(folder / "pipe")
    Snapshot(folder, 1000).write(tmp_path / "copy")
    with tarfile.open(tmp_path / "copy") as tar:
        found = {member.name: member.linkname or member.mode & 0o100 for member in tar}
    odd = os.fsdecode(b"caf\xe9 \n")
    assert found == {"run.sh": 0o100, "whole": "run.sh", "data": "/scratch/data", odd: 0}


def test_too_much_is_refused_before_the_site_is_asked(cli, tmp_path, monkeypatch):
    make(tmp_path, {"data/big": ""})
    os.truncate(tmp_path / "data/big", 1 << 40)
    said = cli("up", "--site", "delftblue", "--ssh", "site", code=125).stderr
    assert "over the limit of 500M" in said
    assert "1024G  data" in said
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="your whole home"):
        files_of(tmp_path)
