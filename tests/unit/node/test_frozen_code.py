"""Each Python of a job reads the code of its `up`, while it runs in the user's own folder."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import output_of

from launcher.node.host import python_hooks
from launcher.node.host.frozen_code import FrozenCode
from launcher.node.host.python_hooks import PythonHooks
from launcher.node.protocol.errors import NodeError
from launcher.node.protocol.folders import ClusterFolder
from launcher.staging import frozen_code

TRAIN = """
import inspect, multiprocessing, pathlib, pickle, subprocess, sys
from package import model
from spaces.inner import extra

def in_child():
    return "old child"

if __name__ == "__main__":
    print("old script", model.name(), extra.NAME, inspect.getsource(model.name).split()[-1])
    print(pathlib.Path("settings.yaml").read_text(), open("data/input.json").read())
    print(__file__, model.__file__, sys.path[0], flush=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(in_child), pickle.loads(pickle.dumps(open)) is open, flush=True)
    subprocess.run([sys.executable, "-c", "from package import model; print(model.name())"])
    raise ValueError("old line")
"""
FILES = {
    "train.py": TRAIN,
    "package/__init__.py": "",
    "package/model.py": "def name():\n    return 'old-model'\n",
    "spaces/inner/extra.py": "NAME = 'old-extra'",
    "settings.yaml": "old-settings",
    "data/input.json": "old-data",
    "run.sh": "source inner.sh; cat shell.toml",
    "inner.sh": "",
    "shell.toml": "",
    "sweep.sh": "launcher up -- bash run.sh",
    ".gitignore": "data/",
}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    output_of("git", "init", "-q", folder)
    output_of("git", "add", ".", cwd=folder)
    return folder


@pytest.fixture
def up(tmp_path, project, monkeypatch):
    """Freezes a command's code. Gives a function that runs the command as a node would."""
    monkeypatch.setattr(python_hooks.sysconfig, "get_path", lambda _: tmp_path / "read-only")
    cluster = ClusterFolder(tmp_path / "cluster")
    cluster.rewritten.mkdir(parents=True)

    def freeze(*command):
        cluster.frozen_code.write_bytes(frozen_code.freeze(command, project, ()))

        def run():
            env = {"PATH": os.environ["PATH"]}
            code = FrozenCode(cluster, "", tmp_path / "copies")
            code.install(PythonHooks(tmp_path / "hooks", False), env)
            code.require_unchanged_for_shells(command)
            return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)

        return run

    return freeze


def edit(project):
    for name, text in FILES.items():
        (project / name).write_text(f"# a line more\n{text}".replace("old", "new"))


def delete(project):
    (project / "train.py").unlink()
    (project / "settings.yaml").unlink()
    for name in ("package", "spaces"):
        shutil.rmtree(project / name)
    (project / "package/__pycache__").mkdir(parents=True)


@pytest.mark.parametrize("change", [lambda _: None, edit, delete])
@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_code_is_as_it_was_and_data_as_it_is(project, up, change, words):
    run = up(sys.executable, *words)
    change(project)
    (project / "data/input.json").write_text("new-data")
    done = run()
    assert done.stdout.splitlines() == [
        "old script old-model old-extra 'old-model'",
        "old-settings new-data",
        f"{project}/train.py {project}/package/model.py {project}",
        "old child True",
        "old-model",
    ], done.stderr
    assert 'raise ValueError("old line")' in done.stderr
    assert ("settings.yaml has changed" in done.stderr) == (change in (edit, delete))
    assert not list(project.rglob("*.pyc"))


@pytest.mark.parametrize(
    "writes",
    [
        "open('settings.yaml', 'w').write('own')",
        "import os; open('draft', 'w').write('own'); os.replace('draft', 'settings.yaml')",
    ],
)
def test_a_job_reads_what_it_has_written_itself(up, writes):
    reads = "print(open('settings.yaml').read())"
    run = up("sh", "-c", '"$0" -c "$1" && "$0" -c "$2"', sys.executable, writes, reads)
    assert run().stdout == "own\n"


@pytest.mark.parametrize("name", ["run.sh", "inner.sh", "shell.toml"])
def test_a_change_that_a_shell_would_read_fails_the_job(project, up, name):
    run = up("bash", "run.sh")
    for harmless in ("sweep.sh", "settings.yaml"):
        (project / harmless).write_text("new")
    assert run().returncode == 0
    (project / name).write_text("new")
    with pytest.raises(NodeError, match=f"{name} has changed since"):
        run()


def test_a_folder_that_is_too_large_to_search_is_not_refused(project, monkeypatch, caplog):
    monkeypatch.setattr(frozen_code, "_MOST_ENTRIES", 3)
    assert b"old script" in frozen_code.freeze(["python", "-m", "train"], project, ())
    assert "the search for code stopped" in caplog.text
