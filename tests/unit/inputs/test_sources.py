"""What --input and --local-input accept, and what `up` says of the rest before it does anything."""

import json
import random
import subprocess
import sys

import pytest

from launcher.errors import ConfigError, RequestError
from launcher.inputs.hub import Repository
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.submit import create, plan_cluster

FETCH = """
import json, sys
from launcher.errors import LauncherError
from launcher.inputs.hub import Repository
try:
    folder = Repository.parse(sys.argv[1]).fetch()
    print(json.dumps([folder.name, json.loads((folder / "config.json").read_text())["model_type"]]))
except LauncherError as error:
    print(json.dumps(error.message))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    for name in ("train.py", "data/a.csv", "data/deep/b.csv", "other/data/c.csv", "../big/set/d"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    (folder / ".env").write_text("KEY=secret")
    monkeypatch.chdir(folder)
    return folder


def plan(command=(), site="local", **options):
    return plan_cluster(resolve_request(site, snapshot=True, **options), command=command)


@pytest.mark.parametrize("typed", ["data", "data/", "./data", "other/../data", "{}/data//"])
def test_any_way_to_type_a_path_gives_the_same_input(project, typed):
    (item,) = plan(inputs=typed.format(project)).inputs.planned
    assert (item.name, item.source, item.relative) == ("data", f"{project}/data", "data")


def test_the_copy_leaves_an_input_out_and_the_command_may_name_its_files(project):
    (project / "linked").symlink_to("../big")
    command = ["python", "train.py", "data/a.csv", "linked/set/d"]
    draft = plan(command, inputs=["data", "linked/set"], local_inputs=["data"])
    sent = set(map(str, draft.workdir.snapshot.names()))
    assert sent == {".env", "train.py", "other", "other/data", "other/data/c.csv"}
    planned = [(each.relative, each.is_local) for each in draft.inputs.planned]
    assert planned == [("data", True), ("linked/set", False)]


def test_a_setting_is_relative_to_its_file_and_a_variable_is_a_list(project, monkeypatch):
    (project / "launcher.toml").write_text('inputs = ["data", "hf://org/model@v1"]')
    monkeypatch.setenv("LAUNCHER_LOCAL_INPUTS", "../big/set , site:~/corpus/")
    found = {each.name: each.source for each in plan().inputs.planned}
    assert found == {
        "data": f"{project}/data",
        "model": "hf://org/model@v1",
        "set": f"{project.parent}/big/set",
        "corpus": "site:~/corpus",
    }


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["missing"], "there is no input .*/missing"),
        (["data", "other/data"], "would both be .LAUNCHER_INPUT_DIR/data"),
        (["data", "hf://org/data"], "would both be"),
        (["data", "data/deep"], "is a part of the input data"),
        (["."], "is the working folder itself"),
        (["/"], "has all of"),
        ([".env"], "is a file of secrets"),
        ([""], "is not the path of an input"),
        (["site:/"], "does not end in a name"),
        (["s3://bucket/data"], "s3:// is no kind of input"),
        (["hf://model"], "names nothing on the Hugging Face Hub"),
    ],
)
def test_a_bad_input_is_refused_as_the_cluster_is_planned(project, inputs, message):
    with pytest.raises(ConfigError, match=message):
        plan(inputs=inputs, env_files=[".env"])


def test_a_disk_that_the_profile_knows_to_be_too_small_is_said_before_a_build(project):
    (project / "site.toml").write_text('extends = "local"\ndisk_size = "1M"')
    (project / "data/a.csv").write_bytes(bytes(2 << 20))
    with pytest.raises(RequestError, match=r"the local inputs take 2M, and .* a disk of 1M"):
        create(plan(site="./site.toml", local_inputs=["data"]))


def test_no_hub_source_leads_out_of_the_cache():
    chance = random.Random(0)
    parts = ["org", "a.b", "..", ".", "/", "/", "@", "datasets/", " ", "\n", "-", "v1"]
    accepted = 0
    for _ in range(5000):
        try:
            found = Repository.parse("hf://org/" + "".join(chance.choices(parts, k=4)))
        except ConfigError:
            continue
        accepted += 1
        names = [found.cache_folder, found.name, *found.revision.split("/")]
        assert all(name and name[0] not in ".-" and "/" not in name for name in names)
    assert accepted > 100


def test_the_hub_gives_a_commit_which_alone_is_accepted_without_a_network(hub_model, monkeypatch):
    def fetch(source):
        argv = [sys.executable, "-c", FETCH, source]
        return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)

    source = f"hf://{hub_model.id}"
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_model.cache))
    assert fetch(source) == [hub_model.commit, "bert"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch(source) == f"cannot fetch {hub_model.id} from the Hugging Face Hub"
    assert fetch(f"{source}@{hub_model.commit}") == [hub_model.commit, "bert"]
