"""Merging the logs of Ray's workers."""

import io
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import store_run

import launcher
from launcher.node.pod import common as pod_common
from launcher.node.protocol.constants import MIB
from launcher.node.protocol.worker_logs import WorkerLogs
from launcher.node.ray import log_copy


def append(folder, name, data):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("ab") as file:
        file.write(data)


def test_each_log_gets_a_heading_and_silent_workers_get_none(tmp_path):
    append(tmp_path, "worker-aa-01000000-100.err", b":job_id:01000000\nbad")
    append(tmp_path, "worker-aa-01000000-100.out", b":job_id:01000000\ngood\n")
    append(tmp_path, "worker-bb-01000000-99.out", b"first\n")
    append(tmp_path, "worker-cc-01000000-7.out", b":job_id:01000000\n")
    append(tmp_path, "raylet.out", b"not a worker\n")
    logs = WorkerLogs(tmp_path, "n2")
    assert b"".join(logs.new_output()).decode().splitlines() == [
        "==> n2, pid 99, stdout <==",
        "first",
        "==> n2, pid 100, stdout <==",
        "good",
        "==> n2, pid 100, stderr <==",
        "bad",
    ]
    (tmp_path / "worker-bb-01000000-99.out").write_text("new\n")  # as after a rotation
    assert b"".join(logs.new_output()) == b"\n==> n2, pid 99, stdout <==\nnew\n"
    assert list(logs.new_output()) == []


@given(st.lists(st.binary(min_size=1), min_size=1, max_size=5))
def test_a_growing_log_arrives_whole_and_once(writes):
    with tempfile.TemporaryDirectory() as folder:
        logs = WorkerLogs(Path(folder), "n")
        seen = b""
        for data in writes:
            append(Path(folder), "worker-a-1.out", data)
            seen += b"".join(logs.new_output())
    assert seen == b"==> n, pid 1, stdout <==\n" + b"".join(writes)


def test_a_pod_sends_large_logs_in_parts_and_only_up_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_common, "WORKERS_LIMIT", 2 * MIB)
    append(tmp_path, "worker-a-1.out", b"x" * 5 * MIB)
    sent = []
    relay = pod_common.WorkerOutputRelay(tmp_path, "n", sent.append)
    relay.send_new()
    relay.send_new()
    assert [part.count(b"x") for part in sent] == [MIB, MIB, 0]
    assert b"left out the rest" in sent[-1]


def test_an_ended_clusters_worker_logs_come_from_each_node_or_from_one(caplog):
    resources = {"nodes": 2, "cpus": 1, "gpus": 0, "memory": 1, "time": None}
    nodes = store_run("train", resources=resources) / "attempts/1/nodes"
    append(nodes / "1", "name", b"local-1\n")
    append(nodes / "0/ray", "worker-a-1.out", b"on the head\n")
    append(nodes / "1/ray", "worker-b-2.out", b"y" * (MIB + 5))
    (nodes / "1/ray" / log_copy.LEFT_OUT).touch()

    def logs(**options):
        output = io.BytesIO()
        launcher.get("train").logs(output, workers=True, **options)
        return output.getvalue()

    head = b"==> local-0, pid 1, stdout <==\non the head\n"
    assert logs(node="local-0", follow=True) == head
    assert logs() == head + b"==> local-1, pid 2, stdout <==\n" + b"y" * (MIB + 5)
    assert "local-1: its workers printed more than it keeps" in caplog.text
    with pytest.raises(launcher.ConfigError, match="--node, with one of local-0, local-1"):
        logs(follow=True)


def test_a_host_that_was_added_twice_gives_the_logs_of_both_times():
    folder = store_run("train")
    left = [{"id": f"{job}.0", "name": "n2", "why": "was drained"} for job in (1, 2)]
    head = json.loads((folder / "attempts/1/ready.json").read_text())["nodes"]
    (folder / "attempts/1/members.json").write_text(json.dumps({"nodes": head, "left": left}))
    for job in (1, 2):
        append(folder / f"added/{job}/nodes/0/ray", f"worker-a-{job}.out", b"in job %d\n" % job)
    for node in (None, "n2"):
        output = io.BytesIO()
        launcher.get("train").logs(output, workers=True, node=node)
        assert re.findall(rb"in job \d", output.getvalue()) == [b"in job 1", b"in job 2"]
