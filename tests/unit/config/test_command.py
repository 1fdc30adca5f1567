"""A command whose script is missing is refused before the queue."""

import pytest

from launcher import ConfigError
from launcher.config.command import require_script
from launcher.node.host.variables import hide_launchers_venv


@pytest.fixture(autouse=True)
def scripts(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "train.py").touch()
    (tmp_path / "jobs/start.sh").touch()
    (tmp_path / "data").symlink_to("/only/on/the/nodes")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("python trian.py", "did you mean train.py"),
        ("python3.12 -u -B Train.py --epochs 3", "did you mean train.py"),
        ("bash -e jobs/strat.sh", "did you mean jobs/start.sh"),
        ("./jobs/start", "did you mean ./jobs/start.sh"),
        ("python gone/other.py", "there is no gone/other.py"),
    ],
)
def test_a_missing_script_is_refused(tmp_path, command, complaint):
    with pytest.raises(ConfigError, match=complaint):
        require_script(command.split(), tmp_path, dry_run=False)


@pytest.mark.parametrize(
    "command",
    [
        "python train.py trian.py",
        "python -m trian",
        "python -X dev train.py",
        "python /opt/app/trian.py",
        "python data/trian.py",
        "python ../trian.py",
        "python -",
        "sh -ec trian.py",
        "torchrun trian.py",
        "python",
    ],
)
def test_what_may_work_on_the_nodes_is_let_through(tmp_path, caplog, command):
    require_script(command.split(), tmp_path, dry_run=False)
    assert not caplog.text


def test_up_refuses_before_it_builds_and_a_dry_run_refuses_only_a_typo(cli):
    said = cli("up", "--site", "slurm", "--", "python", "trian.py", code=125).stderr
    assert "did you mean train.py?" in said
    cli("up", "--dry-run", "--", "python", "trian.py", code=125)
    assert "warning: there is no new.py" in cli("up", "--dry-run", "--", "python", "new.py").stderr


def test_a_script_that_the_snapshot_leaves_out(cli, tmp_path):
    (tmp_path / ".gitignore").write_text("train.py")
    words = ["--site", "slurm", "--ssh", "nowhere", "--dry-run", "--", "python", "train.py"]
    assert "train.py is left out of the copy" in cli("up", *words, code=125).stderr


def test_of_launchers_venv_only_launcher_stays_on_the_path(tmp_path):
    for name in ("ours/bin/launcher", "ours/pyvenv.cfg", "other/bin/pip", "other/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    env = {"PATH": f"{tmp_path}/ours/bin:{tmp_path}/other/bin:/usr/bin"}
    hide_launchers_venv(env, links := tmp_path / "links")
    assert env["PATH"] == f"{links}:{tmp_path}/other/bin:/usr/bin"
    assert [link.readlink() for link in links.iterdir()] == [tmp_path / "ours/bin/launcher"]
