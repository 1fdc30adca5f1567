"""A project with data, whose cluster says what each node reads. It runs on any backend."""

import json
import shutil

import pytest
from helpers import give_to_user

# Prints what this node has in each input, where that really is, and whether it could be changed.
READ = """
import json, os, pathlib, sys
found = {}
for link in pathlib.Path(os.environ["LAUNCHER_INPUT_DIR"]).iterdir():
    files = sorted(each for each in [link, *link.rglob("*")] if each.is_file())
    found[link.name] = {
        "text": " ".join(file.read_text()[:10] for file in files),
        "real": str(link.resolve()),
        "is_writable": any(os.access(each, os.W_OK) for each in [link, *files]),
    }
print(json.dumps(found | {"relative": " ".join(open(each).read() for each in sys.argv[1:])}))
"""


class DataProject:
    def __init__(self, place, name):
        self.place, self.name = place, name
        self.folder = place.work / name
        self.write({"read.py": READ, ".gitignore": "data\n", "data/a": "a1", "data/deep/b": "b1"})
        self.write({"sets/big.bin": "large".ljust(5 << 20, "-")})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        give_to_user(self.folder)

    def launcher(self, *words, **options):
        return self.place.run("env", "--chdir", self.folder, "launcher", *words, **options)

    def up(self, *words, nodes=1, site=None, **options):
        words = self.place.up_words(self.name, *words, nodes=nodes, site=site)
        return self.launcher(*words, **options)

    def seen(self, *relative):
        """Gives what the nodes have, which must be the same on all, down to the real paths."""
        found = []
        for node in self.place.status(self.name)["nodes"]:
            words = ["exec", self.name, "--node", node["name"], "--", "python", "read.py"]
            found.append(json.loads(self.launcher(*words, *relative).stdout))
        assert all(each == found[0] for each in found), found
        return found[0]


@pytest.fixture
def data_project(name):
    made = []

    def make(place):
        made.append(DataProject(place, name))
        return made[-1]

    yield make
    for each in made:
        shutil.rmtree(each.folder, ignore_errors=True)


def follow_a_running_cluster(project, *words):
    """Inputs reach every node, follow edits, can be added, and are no results."""
    project.up("--input", "data", "--local-input", "sets/big.bin", *words, nodes=2)
    seen = project.seen("data/deep/b")
    assert (seen["data"]["text"], seen["relative"]) == ("a1 b1", "b1")
    assert seen["big.bin"]["text"] == "large-----"
    assert not (seen["data"]["is_writable"] or seen["big.bin"]["is_writable"])

    project.write({"data/deep/b": "b2", "more/c": "c1"})
    (project.folder / "data/a").unlink()
    project.launcher("update", project.name)  # `more` is sent as code, before it becomes an input
    project.launcher("update", project.name, "--local-input", "more")
    project.write({"more/c": "c2"})
    project.launcher("scale", project.name, "--nodes", 3)
    seen = project.seen("data/deep/b", "more/c")
    assert (seen["data"]["text"], seen["more"]["text"], seen["relative"]) == ("b2", "c2", "b2 c2")
    copies = ["sh", "-c", 'ls "$0"/../../..', seen["more"]["real"]]
    assert len(project.launcher("exec", project.name, "--", *copies).stdout.split()) == 2

    project.launcher("down", project.name)
    project.launcher("pull", project.name, code=None)
    assert not [file for file in project.folder.glob("results/**/[!.]*") if file.is_file()]
    return seen


def repeat_a_run(project, *words):
    """Gives a function that repeats the run, after its data and its code have changed."""
    command = ["--", "python", "read.py", "data/a"]
    first = project.up("--input", "data", *words, *command)
    assert json.loads(first.stdout)["relative"] == "a1"
    (recorded,) = project.place.status(project.name)["record"]["inputs"]
    assert (recorded["name"], recorded["files"], recorded["size"]) == ("data", 2, 4)
    assert recorded["sha256"][:12] in project.launcher("status", project.name).stdout
    project.write({"data/a": "a2", "read.py": "raise SystemExit('edited')"})

    def rerun(*more, code=0):
        done = project.launcher("rerun", f"{project.name}/1", *more, code=code)
        return done.stderr if code else json.loads(done.stdout)["relative"]

    return rerun
