"""The decisions that the examples make before they start a framework, on a stand-in for Ray."""

import asyncio
import json
import os
import re
import runpy
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import TESTS

EXAMPLES = TESTS.parent / "examples"
RAY = """
import json, os, types
def init(): pass
def shutdown(): pass
def get_runtime_context(): return types.SimpleNamespace(get_node_id=lambda: "0")
def nodes():
    dead = {"NodeID": "dead", "Alive": False, "Resources": {"GPU": 7.0}}
    return [dead] + [
        {"NodeID": str(rank), "Alive": True, "Resources": {"GPU": float(gpus)} if gpus else {}}
        for rank, gpus in enumerate(json.loads(os.environ["GPUS"]))
    ]
"""
VLLM = f"""#!{sys.executable}
import json, os, sys
json.dump({{"argv": sys.argv[1:], "env": dict(os.environ)}}, open("vllm.json", "w"))
"""


@pytest.fixture
def serve(tmp_path):
    """Runs serve_vllm.py on nodes with these GPUs. Gives the result, and what vLLM was given."""
    (tmp_path / "ray.py").write_text(RAY)
    (tmp_path / "vllm").write_text(VLLM)
    (tmp_path / "vllm").chmod(0o755)

    def run(gpus, *words, **variables):
        env = dict.fromkeys(["PATH", "PYTHONPATH", "TMPDIR"], os.fspath(tmp_path))
        env |= {"GPUS": json.dumps(gpus), "LAUNCHER_CLUSTER": "chat", **variables}
        argv = [sys.executable, EXAMPLES / "serve_vllm.py", "org/model", *words]
        done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
        given = tmp_path / "vllm.json"
        return done, json.loads(given.read_text()) if given.exists() else None

    return run


@pytest.mark.parametrize(
    ("gpus", "tensor", "pipeline"), [([1], 1, 1), ([4, 4, 4], 4, 3), ([2, 0, 2], 2, 2)]
)
def test_vllm_gets_its_sizes_from_the_cluster(serve, gpus, tensor, pipeline):
    _, given = serve(gpus, "--port", "8123", "--max-model-len", "4096")
    assert given["argv"] == [
        "serve",
        "org/model",
        "--distributed-executor-backend=ray",
        f"--tensor-parallel-size={tensor}",
        f"--pipeline-parallel-size={pipeline}",
        "--host=127.0.0.1",
        "--port=8123",
        "--middleware=serve_vllm.RequireKey",
        "--max-model-len",
        "4096",
    ]


@pytest.mark.parametrize(
    ("gpus", "complaint"),
    [([0], "a GPU on the head"), ([0, 4], "a GPU on the head"), ([4, 2], "they have [4, 2]")],
)
def test_vllm_is_not_started_on_gpus_that_it_cannot_use(serve, gpus, complaint):
    done, given = serve(gpus)
    assert (done.returncode, given) == (1, None)
    assert complaint in done.stderr


def test_vllm_gets_a_new_key_that_only_a_private_file_shows(serve):
    done, given = serve([1])
    key = given["env"]["VLLM_API_KEY"]
    file = Path(re.search(r"launcher exec chat -- cat (\S+)", done.stdout)[1])
    assert file.read_text() == f"{key}\n"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert key not in f"{done.stdout} {done.stderr} {given['argv']}"
    port = re.search(r"launcher forward chat (\d+):8000", done.stdout)[1]
    assert f"--port={port}" in given["argv"]
    assert serve([1])[1]["env"]["VLLM_API_KEY"] != key


def test_vllm_keeps_the_users_own_key(serve):
    _, given = serve([1], VLLM_API_KEY="mine")
    assert given["env"]["VLLM_API_KEY"] == "mine"


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize("header", [b"", b"Bearer other", b"Bearer mine"])
def test_no_path_of_vllm_answers_without_the_key(monkeypatch, kind, header):
    monkeypatch.setenv("VLLM_API_KEY", "mine")
    with mock.patch.dict(sys.modules, ray=mock.Mock()):
        require_key = runpy.run_path(str(EXAMPLES / "serve_vllm.py"))["RequireKey"]
    server, send = mock.AsyncMock(), mock.AsyncMock()
    scope = {"type": kind, "path": "/invocations", "headers": [(b"authorization", header)]}
    asyncio.run(require_key(server)(scope, None, send))
    assert (server.called, send.called) == (header == b"Bearer mine", header != b"Bearer mine")


@pytest.fixture
def spark():
    """The names that spark.py defines."""
    modules = dict.fromkeys(["ray", "ray.util.scheduling_strategies"], mock.Mock())
    with mock.patch.dict(sys.modules, modules):
        return runpy.run_path(str(EXAMPLES / "spark.py"))


def test_spark_is_refused_where_nodes_have_the_environment_at_different_paths(spark):
    spark["require_one_prefix"]({"n1": "/opt/env", "n2": "/opt/env"})
    with pytest.raises(SystemExit, match=r"(?s)/a/env on n1, /b/env on n2.*--format sif"):
        spark["require_one_prefix"]({"n1": "/a/env", "n2": "/b/env"})


@pytest.mark.parametrize(("cpus", "cores"), [([2], 1), ([1, 2], 1), ([47, 48], 47), ([8, 8], 7)])
def test_spark_leaves_a_cpu_for_ray_data(spark, cpus, cores):
    assert spark["executor_cores"](cpus) == cores


@pytest.mark.parametrize("cpus", [[], [1], [1, 1]])
def test_spark_is_refused_where_it_would_take_every_cpu(spark, cpus):
    with pytest.raises(SystemExit, match="more --cpus"):
        spark["executor_cores"](cpus)


def test_spark_opens_its_ports_only_when_told_to(spark, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["spark.py"])
    with pytest.raises(SystemExit, match="try: --allow-open-ports"):
        spark["main"]()
