"""Results cross from a pod to the head whole, and no two of them get one name."""

import os
import socket
import threading
from pathlib import PurePosixPath
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.node.pod import result_files, result_receiver
from launcher.node.pod.result_sender import LAST, UNASKED, ResultSender
from launcher.node.protocol.folders import ClusterFolder
from launcher.node.protocol.pod_results import pulled_names
from launcher.node.protocol.wire import Link

TOPS = ["output", *(f"gathered/{n}/{p}" for n in ("head", "a") for p in ("output", "workdir"))]
WORDS = st.sampled_from(["x", "workdir", "nodes", "a", "output"])
STORED = st.tuples(st.sampled_from(TOPS), st.lists(WORDS, min_size=1, max_size=4))


@given(st.dictionaries(STORED.map(lambda each: "/".join([each[0], *each[1]])), st.integers(0, 2)))
def test_every_stored_file_gets_a_name_that_can_exist_beside_the_others(times):
    names = [PurePosixPath(name) for name in pulled_names(times).values()]
    assert len(set(names)) == len(times)
    assert not {parent for name in names for parent in name.parents} & set(names)


def test_the_last_writer_has_the_name():
    times = {"output/m": 1, "gathered/a/output/m": 2, "gathered/a/workdir/m": 0}
    assert pulled_names(times) == {
        "gathered/a/output/m": "m",
        "output/m": "nodes/head/output/m",
        "gathered/a/workdir/m": "workdir/m",
    }


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """A worker's sender, joined to a head's receiver. `kept` gives what is on the volume."""
    for folder in ("output", "work", "volume", "head"):
        (tmp_path / folder).mkdir()
    (tmp_path / "work/uploaded").write_text("no result")
    (tmp_path / "taken").touch()
    os.utime(tmp_path / "taken", ns=((tmp_path / "work/uploaded").stat().st_ctime_ns,) * 2)
    monkeypatch.setattr(result_files, "WORKDIR_TAKEN", tmp_path / "taken")
    monkeypatch.setattr(result_receiver, "CLUSTER", tmp_path / "head")
    monkeypatch.setattr(result_receiver, "_LARGEST_RESERVE", 0)
    context = SimpleNamespace(
        plan={"workdir": str(tmp_path / "work"), "kube": {"shared": [], "lasting": "/volume"}},
        secrets={"environment": {"HOME": str(tmp_path)}},
        cluster=ClusterFolder(tmp_path),
        output=tmp_path / "output",
        temp_dir=tmp_path / "temp",
        is_head=False,
    )
    receiver = result_receiver.ResultReceiver(tmp_path / "volume")

    def connect():
        ours, theirs = map(Link, socket.socketpair())

        def serve():
            with theirs.socket:
                receiver.serve(theirs, theirs.receive_message())

        threading.Thread(target=serve).start()
        return ours

    def kept():
        top = tmp_path / "volume/gathered/a"
        return {str(f.relative_to(top)): f.read_bytes() for f in top.rglob("*") if f.is_file()}

    send = ResultSender(context, "a", connect).send
    return SimpleNamespace(send=send, kept=kept, receiver=receiver, output=context.output)


def test_the_copy_follows_rewrites_deletions_links_and_odd_names(pod, tmp_path):
    odd = os.fsdecode(b"a b\n\xff")
    (pod.output / "step").mkdir()
    (pod.output / "step" / odd).write_text("1")
    (pod.output / "linked").symlink_to(tmp_path / "work/uploaded")
    (pod.output / "loop").symlink_to(".")
    pod.send(UNASKED)
    assert pod.kept() == {f"output/step/{odd}": b"1", "output/linked": b"no result"}

    (pod.output / "step" / odd).unlink()
    (pod.output / "step").rmdir()
    (pod.output / "step").write_text("2")
    (pod.output / "linked").unlink()
    pod.send(UNASKED)
    times = (pod.output / "step").stat()
    (pod.output / "step").write_text("3")
    os.utime(pod.output / "step", ns=(times.st_atime_ns, times.st_mtime_ns))
    pod.send(LAST)
    assert (pod.kept(), pod.receiver.awaited) == ({"output/step": b"3"}, {"a": set()})


def test_a_file_that_keeps_changing_is_named_and_its_last_whole_copy_stays(pod, monkeypatch):
    (pod.output / "model").write_text("whole")
    pod.send(UNASKED)
    send = Link.send

    def send_and_rewrite(link, *frame):
        send(link, *frame)
        with (pod.output / "model").open("a") as file:
            file.write("more")

    monkeypatch.setattr(Link, "send", send_and_rewrite)
    (pod.output / "model").write_text("torn")
    pod.send(LAST)
    assert pod.kept() == {"output/model": b"whole"}
    assert pod.receiver.awaited == {"a": {"output/model"}}
