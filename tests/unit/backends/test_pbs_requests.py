"""From options to a PBS header, and what PBS and the workspace commands say back."""

import re
import textwrap
from pathlib import Path

import pytest
from helpers import TESTS

from launcher.backends.pbs.in_allocation import parse_vnodes
from launcher.config.plan import NodeShape
from launcher.staging.workspaces import parse_remaining
from launcher.util import paths


def header(cli, *words):
    return re.findall("^#PBS (.*)", cli("up", *words, "--dry-run").stdout, re.M)[1:]


@pytest.fixture
def successors():
    """The profiles that docs/hawk.md shows."""
    page = (TESTS.parent / "docs/hawk.md").read_text()
    (paths.config_dir() / "sites").mkdir(parents=True)
    for name, text in re.findall(r"```toml\n# \S+/(\w+\.toml)\n(.*?)```", page, re.S):
        (paths.config_dir() / "sites" / name).write_text(textwrap.dedent(text))


def test_hawk_gets_whole_nodes_one_chunk_a_host(cli):
    assert header(cli, "--site", "hawk", "--nodes", 3, "--time", "1d") == [
        "-l select=3:node_type=rome",
        "-l place=scatter",
        "-l walltime=24:00:00",
        "-r n",
        "-j oe",
    ]
    assert header(cli, "--site", "hawk", "--queue", "test", "--time", "90s")[0] == "-q test"
    refusal = cli("up", "--site", "hawk", "--queue", "test", "--dry-run", code=125).stderr
    assert "try: --time 25m" in refusal


def test_plain_pbs_counts_each_resource(cli):
    words = ["--nodes", 2, "--gpus", 2, "--memory", "1.5G", "--account", "a1", "--queue", "q@s"]
    assert header(cli, "--site", "pbs", *words)[:3] == [
        "-q q@s",
        "-A a1",
        "-l select=2:ncpus=8:mem=1536mb:ngpus=2",
    ]
    said = cli("up", "--site", "pbs", "--account", "a\n#PBS -V", "--dry-run", code=125).stderr
    assert "cannot be the name" in said


def test_the_successors_profiles_and_cuda_on_amd_gpus(cli, successors):
    assert "node_type=clx-ai" in header(cli, "--site", "vulcan", "--gpus", 1)[1]
    for words in ([], ["--env", "ray-cuda"]):
        said = cli("up", "--site", "hunter", *words, "--dry-run", code=125).stderr
        assert "cannot use the AMD GPUs" in said
    assert header(cli, "--site", "hunter", "--env", "ray-cpu", "--nodes", 6)[:2] == [
        "-l select=6:node_type=mi300a:ncpus=96:mpiprocs=1",
        "-l place=scatter:excl",
    ]


def test_a_laptop_with_pbs_jobid_exported_is_not_in_a_job(cli, monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "2316419.hawk-pbs5")
    assert header(cli, "--site", "hawk")


def test_each_hosts_share_of_an_allocation():
    text = "(a:ncpus=2:mem=1gb)+(b[0]:ncpus=1:ngpus=1+b[1]:ncpus=3:mem=2048kb)+(a:ncpus=2:mem=1gb)"
    assert parse_vnodes(text, "ngpus") == [NodeShape(4, 0, 2 << 30), NodeShape(4, 1, 2 << 20)]


def test_the_time_left_of_each_workspace():
    listing = """id: launcher
     workspace directory  : /lustre/ws/me-launcher
     remaining time       : 9 days 23 hours
     available extensions : 3
id: old
     workspace directory  : /lustre/ws/me-old
     remaining time       : expired
"""
    left = {Path("/lustre/ws/me-launcher"): 239 * 3600, Path("/lustre/ws/me-old"): 0}
    assert parse_remaining(listing) == left
