"""`ls`, `wait`, `down` and the shell's completion, on records of clusters that never ran."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import HOUR, store_bookmarks, store_run

from launcher.cli import root
from launcher.util import paths
from launcher.util.text import printable
from launcher.util.units import parse_time, show_rounded_time


def offered(line):
    *words, typed = line.split(" ")
    items = ShellComplete(root.cli, {}, "launcher", "").get_completions(words, typed)
    return [item.value for item in items if item.type == "plain"]


@given(st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join))
def test_printable_text_has_nothing_for_a_terminal_to_act_on(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


@given(st.integers(1, 10**8))
def test_a_rounded_time_can_be_read_back_and_is_close(seconds):
    assert 0.95 * seconds < parse_time(show_rounded_time(seconds)) <= seconds


def test_ls_shows_age_time_used_and_the_command_as_plain_text(cli):
    store_run("train", 1, age=50 * HOUR, used=2 * HOUR + 330, command=["echo", "x" * 99])
    store_run("train", 2, age=3 * HOUR, used=75, command=["echo", "[red]\x1b[2J\n\udcff"])
    heading, first, second = cli("ls", "train").stdout.splitlines()
    assert heading.split()[5:8] == ["AGE", "USED", "COMMAND"]
    assert re.match(r"train/1 .* 2d2h +2h5m +echo x{32}\.\.\. ", first)
    assert re.match(r"train .* 3h\S* +1m15s ", second)
    assert r"echo '[red]\x1b[2J\n\udcff'" in second
    done = cli("ls")
    assert "train/1" not in done.stdout
    assert "--all` lists the earlier runs" in done.stderr


def test_wait_prints_each_output_in_turn_and_exits_with_the_first_failure(cli):
    for name, code in (("a", 0), ("b", 3), ("c", 4)):
        store_run(name, code=code)
    argv = [sys.executable, "-m", "launcher", "wait", "a", "c", "b"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 4
    assert done.stdout == "output of a/1\noutput of c/1\noutput of b/1\n"
    assert re.search(r"^b +failed +the command exited 3$", done.stderr, re.M)
    listed = json.loads(cli("wait", "a", "--json").stdout)
    assert [(each["name"], each["state"]) for each in listed] == [("a", "succeeded")]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["live", "lvie"], "nothing was done\n  there is no cluster 'lvie'\n    try: live"),
        (["--all"], "no terminal to ask on\n  try: --yes"),
        (["--all", "--yes", "live"], "give names or --all, not both"),
    ],
)
def test_down_stops_nothing_unless_it_is_clear_what_is_meant(cli, words, complaint):
    folder = store_run("live", code=None)
    assert complaint in cli("down", *words, code=125, stdin=subprocess.DEVNULL).stderr
    assert not (folder / "attempts/1/outcome").exists()


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["--site", "cpu"], ["tests", "thesis"]),
        (["--site", "gpu"], ["on-gpu"]),
        (["--site", "cpu", "--workspace", "tests"], ["tests"]),
    ],
)
def test_down_all_spares_other_profiles_and_workspaces_in_the_same_folder(cli, words, meant):
    for site in ("cpu", "gpu"):
        profile = paths.config_dir() / f"sites/{site}.toml"
        profile.parent.mkdir(parents=True, exist_ok=True)
        shared = f'scratch = ["{paths.state_dir()}/local"]'
        profile.write_text(f'extends = "local"\n{shared}\n[workspace]\nname = "thesis"\n')
    store_run("on-gpu", code=None, site="gpu")
    for name in ("tests", "thesis"):
        store_run(name, code=None, site="cpu", workspace={"name": name})
    said = cli("down", "--all", *words, code=125, stdin=subprocess.DEVNULL).stderr
    assert sorted(re.findall(r"^(\S+) +[cg]pu ", said, re.M)) == meant


def test_wait_goes_on_after_a_cluster_whose_output_cannot_be_read(cli):
    unreadable = store_run("a") / "attempts/1/stdout"
    unreadable.unlink()
    unreadable.mkdir()
    store_run("b")
    done = cli("wait", "a", "b")
    assert done.stdout == "output of b/1\n"
    assert str(unreadable) in done.stderr


def test_usage_names_a_page_that_it_cannot_write(cli):
    store_run("a")
    assert "~nobody-here/a.html" in cli("usage", "--html", "~nobody-here/a.html", code=125).stderr


def test_completion_knows_sites_and_the_sizes_of_the_site_in_question():
    profile = paths.config_dir() / "sites/mine.toml"
    profile.parent.mkdir(parents=True)
    profile.write_text('extends = "slurm"\n[sizes.mighty]\ncpus = 64\nmemory = "1T"\n')
    assert offered("up --site m") == offered("sites m") == ["mine"]
    assert offered("up --size m") == ["medium"]
    assert offered("up --site mine --size m") == ["medium", "mighty"]
    assert offered("st") == ["status", "stage"]


def test_completion_knows_names_and_runs():
    (store_run("train", 1) / "attempts/1/ended.json").touch()
    (store_run("train", 2) / "attempts/1/ended.json").touch()
    store_run("tune", code=None)
    store_run("$(reboot)")
    assert offered("logs ") == offered("up --after ") == ["train", "tune"]
    assert offered("status train/") == ["train/1", "train/2"]
    assert offered("wait train t") == ["tune"]
    for command in ("down", "exec", "scale", "dashboard", "submit", "job ls", "job ls --name"):
        assert offered(f"{command} t") == ["tune"]
    assert offered("exec tune -- t") == offered("logs --site slurm t") == []


def test_job_ls_takes_the_clusters_name_as_its_argument_or_as_an_option(cli):
    store_run("train", code=3)
    store_run("tune", code=3)
    for words in (["tune"], ["--name", "tune"]):
        assert cli("job", "ls", *words, code=125).stderr.startswith("error: tune ")
    assert "not both" in cli("job", "ls", "tune", "--name", "train", code=125).stderr


def test_completion_is_silent_about_damage(capsys, caplog):
    store_bookmarks()["hawk"].write_text("{")
    assert offered("logs t-") == ["t-3b44c3"]
    assert offered("up --site nowhere --size ") == []
    assert (capsys.readouterr().err, caplog.text) == ("", "")


def test_bash_completes_a_remote_name_with_no_login_and_no_kubernetes_client(tmp_path):
    names = []
    for file in store_bookmarks().values():
        entry = json.loads(file.read_text())
        file.write_text(json.dumps(entry | {"final": None}))
        names.append(entry["plan"]["name"])
    programs = {"ssh": f"touch {tmp_path}/called", "launcher": f'{sys.executable} -m launcher "$@"'}
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    script = """eval "$(_LAUNCHER_COMPLETE=bash_source launcher)"
    COMP_WORDS=(launcher down '') COMP_CWORD=2
    export PYTHONPROFILEIMPORTTIME=1
    _launcher_completion launcher
    echo "${COMPREPLY[@]}"
    """
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == sorted(names)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "launcher.lifecycle.cluster_index" in imported
    assert not imported & {"kubernetes", "requests", "rich"}
    assert not Path(tmp_path, "called").exists()
