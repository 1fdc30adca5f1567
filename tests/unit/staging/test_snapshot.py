"""What goes into the copy of a working folder."""

import os
import re
import tarfile
import tempfile
from pathlib import Path

import pytest
from helpers import output_of
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher import ConfigError
from launcher.staging.snapshot import Snapshot

FILES = ["a.py", "a.log", "d/a.py", "d/b.log", "d/e/a.py", "d/e/keep.log", "e/x y", "d/1", "dxa.py"]
FILES += [":colon", "#hash", "!bang", "é", "[a]", ".env", "d/{a}", "-"]
PATTERNS = ["*.log", "!keep.log", "/a.py", "a.py", "e/", "/e", "!e/", "d/*", "!d/e", "**/a.py"]
PATTERNS += ["d/**", "!*.py", "x y", "# a.py", "*", "!*/", "\\", "!", "d[!a]a.py", "[[:digit:]]"]
PATTERNS += ["[z-a]", "?", "??", "\\#hash", "\\!bang", "\\[a]", "[^a]*", "d/**/a.py", "d**", "{a}"]
PATTERNS += [":colon", "a.py  ", " a.py", "**/", "/**", "d/**/", "*/e", "[a-c].*", ".*", "[-]"]
IGNORE_FILE = st.lists(st.sampled_from(PATTERNS), max_size=4).map("\n".join)


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def files_of(folder, limit=1 << 20):
    return {str(name) for name in Snapshot(folder, limit).names() if not (folder / name).is_dir()}


def what_git_holds(folder):
    listed = output_of("git", "ls-files", "-zco", "--exclude-standard", cwd=folder)
    return set(filter(None, listed.split("\0")))


@given(IGNORE_FILE, IGNORE_FILE, IGNORE_FILE, st.lists(st.sampled_from(FILES), max_size=2))
def test_it_holds_what_git_does(top, inner, excluded, tracked):
    with tempfile.TemporaryDirectory() as work:
        output_of("git", "init", "-q", work)
        ignores = {".gitignore": top, "d/.gitignore": inner, ".git/info/exclude": excluded}
        folder = make(Path(work), dict.fromkeys(FILES, "") | ignores)
        output_of("git", "--literal-pathspecs", "add", "-f", "--", *tracked, cwd=work)
        assert files_of(folder) == what_git_holds(folder)


@given(IGNORE_FILE, IGNORE_FILE)
def test_outside_a_repository_it_holds_what_git_would(top, inner):
    with tempfile.TemporaryDirectory() as work:
        ignores = {".gitignore": top, "d/.gitignore": inner}
        folder = make(Path(work), dict.fromkeys(FILES, "") | ignores)
        ours = files_of(folder)
        output_of("git", "init", "-q", folder)
        assert ours == what_git_holds(folder)


@pytest.mark.parametrize("inside", [".", "ignored", "nested"])
def test_the_global_ignore_file_keeps_a_secret_at_home(tmp_path, inside):
    make(Path(os.environ["XDG_CONFIG_HOME"]), {"git/ignore": ".env"})
    make(tmp_path, {".gitignore": "ignored/\n.git*", f"{inside}/.env": "", f"{inside}/a": ""})
    for repository in (".", "nested"):
        output_of("git", "init", "-q", tmp_path / repository)
    assert files_of(tmp_path / inside) == {"a"}


def test_a_submodule_and_a_nested_repository_follow_their_own_rules(tmp_path):
    make(tmp_path, {".gitignore": "*.log\n.git*"})
    for name in ("sub", "nested"):
        make(tmp_path / name, {".gitignore": "b\n.git*", "a.log": "", "b": ""})
        output_of("git", "init", "-q", tmp_path / name)
    output_of("git", "init", "-q", tmp_path)
    output_of("git", "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub", cwd=tmp_path)
    assert files_of(tmp_path) == {"sub/a.log", "nested/a.log"}


@pytest.mark.parametrize(
    ("line", "brought_back"),
    [("!/data/v1/best.ckpt", {"data/v1/best.ckpt"}), ("!data/", {"data/v1/best.ckpt", "data/a"})],
)
def test_our_own_ignore_file_brings_back_what_git_ignores(tmp_path, line, brought_back):
    files = dict.fromkeys(["data/v1/best.ckpt", "data/a", "data/a.tmp"], "")
    make(tmp_path, files | {".gitignore": "data/\n*.tmp\n.*", ".launcherignore": line})
    output_of("git", "init", "-q", tmp_path)
    assert files_of(tmp_path) == brought_back


@pytest.mark.parametrize(
    "words",
    [
        ["python", "a.py", "--resume", "runs/best[1].ckpt"],
        ["python", "a.py", "model.path=./runs/best[1].ckpt"],
        ["python", "a.py", "link"],
        ["bash", "-ec", "python a.py >runs/old.log --resume='runs/best[1].ckpt';"],
    ],
)
def test_a_command_that_names_a_file_that_is_left_out_is_refused(cli, tmp_path, words):
    make(tmp_path, {".gitignore": "runs/", "a.py": "", "runs/best[1].ckpt": "", "runs/old.log": ""})
    (tmp_path / "link").symlink_to("runs/best[1].ckpt")
    up = ["up", "--site", "delftblue", "--dry-run"]
    cli(*up, "--no-ssh", "--", *words)  # there, the job sees the original
    said = cli(*up, "--ssh", "site", "--", *words, code=125).stderr
    assert "is left out of the copy" in said
    make(tmp_path, {".launcherignore": re.search(r"add the line (\S+)", said)[1]})
    cli(*up, "--ssh", "site", "--", *words)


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
    (tmp_path / "copy").write_bytes(Snapshot(folder, 1000).packed())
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


def test_doctor_says_so_too(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, {".gitignore": "*.ckpt", "a.py": "", "best.ckpt": ""}))
    *_, check = launcher.doctor(["python", "a.py", "best.ckpt"], site="openshift")
    assert (check.name, check.state) == ("command", "failed")
    assert "!/best.ckpt" in check.fix


def test_a_core_dump_is_left_out_and_other_files_of_that_name_are_not(tmp_path):
    header = b"\x7fELF\x02\x01\x01" + bytes(9)
    for name in ("core", "core.4711", "core-python.1"):
        (tmp_path / name).write_bytes(header + b"\x04\x00" + bytes(10_000))
    (tmp_path / "core.so").write_bytes(header + b"\x03\x00")
    (tmp_path / "core.py").write_text("")
    assert list(map(str, Snapshot(tmp_path, 1000).names())) == ["core.py", "core.so"]
