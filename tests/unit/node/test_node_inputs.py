"""A node's own copies of inputs, and the cache for Hugging Face that it gives a cluster."""

import os
from types import SimpleNamespace

import msgspec
import pytest

from launcher.config.plan import Input
from launcher.node.inputs import hub_cache
from launcher.node.inputs.node_inputs import NodeInputs
from launcher.node.protocol.errors import NodeError
from launcher.node.protocol.folders import ClusterFolder


def item(**facts):
    return msgspec.to_builtins(Input(name="data", source="", is_local=True, sha256="1", **facts))


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_local_folder_of_another_users_is_neither_read_nor_cleared(
    tmp_path, monkeypatch, is_ours
):
    other = tmp_path / "local/inputs/precious"
    other.mkdir(parents=True)
    (tmp_path / "data").write_text("x")
    context = SimpleNamespace(
        plan={"input_root": tmp_path, "local_inputs": tmp_path / "local", "snapshot": False},
        first_revision={"inputs": []},
        cluster=ClusterFolder(tmp_path / "cluster"),
        is_head=True,
        is_temp_in_ram=False,
        sees_input_root=True,
    )
    user = os.getuid() if is_ours else os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: user)
    inputs = NodeInputs(context)
    inputs.begin()
    inputs.settle()
    assert other.exists() != is_ours
    if is_ours:
        inputs.prepare([item(path=str(tmp_path / "data"))])
        assert (tmp_path / "local/inputs/1/files/data").read_text() == "x"
    else:
        with pytest.raises(NodeError, match="cannot make the folder"):
            inputs.prepare([item(path=str(tmp_path / "data"))])


def test_the_users_own_cache_stays_within_reach_and_unchanged(tmp_path):
    own, cache = tmp_path / "own/hub", tmp_path / "cache"
    for name in ("a", "b"):
        (own / f"models--org--{name}/refs").mkdir(parents=True)
        (own / f"models--org--{name}/refs/main").write_text("older")
    env = {"HF_HOME": str(own.parent), "HF_HUB_OFFLINE": "0"}
    hub_cache.link_users_cache(cache, env)
    model = item(hub_folder="models--org--a", hub_revision="refs/pr/1", commit="newer")
    hub_cache.add(cache, model, tmp_path)
    references = {str(f.relative_to(cache)): f.read_text() for f in cache.glob("*/refs/main")}
    assert references == {"models--org--a/refs/main": "newer", "models--org--b/refs/main": "older"}
    assert (cache / "models--org--a/refs/refs/pr/1").read_text() == "newer"
    assert (own / "models--org--a/refs/main").read_text() == "older"
    assert hub_cache.variables(cache, env) == {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
