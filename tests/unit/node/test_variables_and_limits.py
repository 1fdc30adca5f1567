import math
import random
import re
import urllib.request

import pytest
from helpers import TESTS

from launcher.node.host import gpus, variables
from launcher.node.host.cgroups import cgroups_of
from launcher.node.ray import log_copy, ray_queries

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


@pytest.mark.parametrize(
    ("own", "given", "kept"),
    [
        (CUDA, {CUDA: "2,3", ROCR: "2,3", "GPU_DEVICE_ORDINAL": "2,3"}, {CUDA: "2,3"}),
        (HIP, {CUDA: "2,3", ROCR: "2,3", HIP: "0"}, {HIP: "2,3"}),
        (CUDA, {ROCR: "1"}, {HIP: "1"}),  # the profile does not say that the GPUs are AMD's
        (CUDA, {"ZE_AFFINITY_MASK": "1"}, {"ZE_AFFINITY_MASK": "1"}),
    ],
)
def test_one_variable_lists_the_gpus(own, given, kept):
    gpus.keep_one_variable(given, own)
    assert given == kept


@pytest.mark.parametrize(("given", "kept"), [({}, {CUDA: ""}), ({HIP: "1"}, {HIP: "1"})])
def test_a_node_without_gpus_sees_only_those_that_the_scheduler_lists(given, kept):
    gpus.hide_unless_listed(given, CUDA)
    assert given == kept


@pytest.mark.parametrize(("usable", "expected"), [(4, "2,3"), (2, "0,1")])
def test_hip_counts_from_zero_if_the_other_gpus_are_hidden(tmp_path, monkeypatch, usable, expected):
    """A folder stands in for a device that a cgroup forbids, since neither can be opened."""
    for number in range(4):
        device = tmp_path / f"renderD{128 + number}"
        device.touch() if number >= 4 - usable else device.mkdir()
    monkeypatch.setattr(gpus, "_RENDER_DEVICES", tmp_path)
    env = {ROCR: "2,3", CUDA: "2,3"}
    gpus.keep_one_variable(env, HIP)
    assert env == {HIP: expected}


def test_nodes_on_one_host_keep_no_list_of_the_callers():
    env = {ROCR: "2,3", "GPU_DEVICE_ORDINAL": "2,3"}
    gpus.assign(env, HIP, ["3"])
    assert env == {HIP: "3"}


def test_proxy_exceptions_keep_the_users_own():
    assert variables.proxy_exceptions({"no_proxy": "a", "http_proxy": ""}, ["b"]) == {}
    env = {"ALL_PROXY": "x", "no_proxy": "a, c", "NO_PROXY": "d"}
    assert variables.proxy_exceptions(env, ["b", "a"])["NO_PROXY"] == "a,c,d,b"
    everything = variables.proxy_exceptions({"http_proxy": "x", "no_proxy": "*"}, ["b"])
    assert urllib.request.proxy_bypass_environment("any", {"no": everything["no_proxy"]})


def test_the_manual_lists_the_clusters_own_variables():
    page = (TESTS.parent / "docs/variables.md").read_text()
    section = page.partition("## The cluster's own variables")[2].partition("\n## ")[0]
    rows = "".join(re.findall(r"^\|[^|]*", section, re.M))
    assert set(re.findall(r"`(\w+)`", rows)) == set(variables.CLUSTER_VARIABLES)


@pytest.mark.parametrize(
    ("membership", "top", "limit_file", "usage_file", "prefix"),
    [
        ("0::/job/step/task", "", "memory.max", "memory.current", ""),
        (
            "5:cpu,cpuacct:/other\n4:memory:/job/step/task",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_jobs_cgroup_is_found(tmp_path, membership, top, limit_file, usage_file, prefix):
    """Plain files stand in for the kernel's."""
    unlimited = "max" if not top else 1 << 62
    for path, limit, usage in (
        ("job", 900, 700),
        ("job/step", 900, 5),
        ("job/step/task", unlimited, 5),
    ):
        folder = tmp_path / top / path
        folder.mkdir(parents=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / usage_file).write_text(f"{usage}\n")
        counts = {"active_file": 100, "inactive_file": 50, "rss": 300, "slab_reclaimable": 200}
        (folder / "memory.stat").write_text(
            "".join(f"{prefix}{k} {n}\n" for k, n in counts.items())
        )
        (folder / "memory.kmem.usage_in_bytes").write_text("200")
    job, _, task = cgroups_of(membership, tmp_path, host_memory=1000)
    assert (job.limit, job.used(), task.limit) == (900, 350, math.inf)
    assert job.polled_by_slurm() == (300 if top else 350)
    assert cgroups_of(membership, tmp_path, host_memory=900)[0].limit == math.inf


@pytest.mark.parametrize("seed", range(20))
def test_the_copy_of_a_log_is_whole_or_has_both_ends(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(log_copy, "FILE_LIMIT", 1000)
    monkeypatch.setattr(log_copy, "WORKERS_LIMIT", 2500)
    dice = random.Random(seed)
    source, target = tmp_path / "from", tmp_path / "to"
    source.mkdir()
    copier = log_copy.LogCopy(source, target)
    for _ in range(40):
        name = dice.choice(["raylet.out", *(f"worker-{number}.out" for number in range(5))])
        with (source / name).open("ab") as log:
            log.write(dice.randbytes(dice.choice([1, 200, 700])))
        copier.copy_new()
        assert sum(copy.stat().st_size for copy in target.glob("worker-*")) <= 2500
        for copy in target.glob("*.out"):
            whole = (source / copy.name).read_bytes()
            start, gap, end = copy.read_bytes().partition(log_copy._GAP)
            assert whole.startswith(start)
            if copy.name == "raylet.out":
                assert whole.endswith(end) and bool(gap) == (len(whole) > 1000)
                assert copy.stat().st_size == min(len(whole), 1000)
            else:
                assert end in whole


@pytest.mark.parametrize(
    ("answer", "is_whole"),
    [
        ({"total": 2, "result": [{}] * 2}, True),
        ({"total": 10_000, "result": [{}] * 10_000}, False),
        ({"total": 3, "result": [{}] * 2}, False),
        ({"total": 0, "result": [], "warnings": ["the GCS did not answer"]}, False),
    ],
)
def test_a_cut_off_or_failed_list_of_tasks_is_noticed(answer, is_whole):
    assert ray_queries._is_whole(answer) == is_whole


def test_a_locale_that_is_not_installed_is_replaced(tmp_path, monkeypatch):
    given = {"LC_TIME": "xx_XX.UTF-8", "LC_NUMERIC": "C", "LC_TERMINAL": "iTerm2"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    env = variables.inherited(tmp_path, {}, print)
    assert {name: env[name] for name in given} == given | {"LC_TIME": "C.UTF-8"}
