"""The real coordinator and followers, joined by socket pairs, under seeded faults.

Each node has its own copy of the working folder, as a pod does. The seed picks the faults, and the
threads' timing varies from run to run.
"""

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from helpers import eventually

from launcher.build.file_listing import Listing
from launcher.build.file_tree import FileTree
from launcher.node.host import memory
from launcher.node.inputs.node_inputs import NodeInputs
from launcher.node.protocol.blobs import send_wanted
from launcher.node.protocol.folders import ClusterFolder
from launcher.node.protocol.wire import Link, start_thread
from launcher.node.scaling.members import Member, Members
from launcher.node.updates.blob_store import BlobStore
from launcher.node.updates.coordinator import Coordinator
from launcher.node.updates.follower import Follower

ENVIRONMENTS = SimpleNamespace(drop_others=lambda: None)
FAULTS = ["", "client cut off", "worker lost", "worker joins", "disk full", "two at once"]


def connect(serve):
    ours, theirs = map(Link, socket.socketpair())

    def run():
        with suppress(OSError), closing(theirs):
            serve(theirs)

    start_thread(run)
    return ours


class World:
    def __init__(self, folder):
        self.folder = folder
        self.members = Members("head")
        self.workers = {}
        self.full = set()
        self.head = self._context("head")
        self.blobs = BlobStore(folder / "head/blobs")
        inputs = NodeInputs(self.head)
        self.updates = Coordinator(
            self.head, None, self.members, self.blobs, ENVIRONMENTS, inputs, list
        )
        self.updates.begin(None)

    def _context(self, name):
        top = self.folder / name
        (top / "workdir").mkdir(parents=True)
        first = {"code": FileTree({}).name, "key": "", "environment": "first", "inputs": []}
        plan = {"snapshot": True, "command": [], "workdir": "", "start_timeout": 60}
        plan |= {
            "lost_timeout": 60,
            "input_root": str(top),
            "local_inputs": str(top),
            "revision": first | {"added": [], "added_bytes": 0, "pieces": [], "projects": []},
        }
        return SimpleNamespace(
            name=name,
            plan=plan,
            is_head=name == "head",
            shares_files=False,
            sees_input_root=True,
            is_temp_in_ram=True,
            script_pid=1,
            environment_id="first",
            cluster=ClusterFolder(top),
            workdir=top / "workdir",
            hooks=SimpleNamespace(folder=top / "packages"),
        )

    def add_worker(self, name):
        context = self._context(name)
        blobs = BlobStore(self.folder / name / "blobs")

        def fetch(names):
            if blobs.lacking(names) and name in self.full:
                raise OSError("No space left on device")
            with closing(connect(lambda link: send_wanted(link, self.blobs.open))) as head:
                blobs.fetch(head, names, {})

        def serve(link):
            member = Member(link, dict.fromkeys(["id", "name", "group", "rank", "via"], name))
            try:
                self.members.admit(member)
                while True:
                    member.update(link.receive_message())
            finally:
                member.gone = "lost"

        def listen():
            with suppress(OSError):
                while True:
                    follower.take(link.receive_message()["order"])

        link = connect(serve)
        inputs = NodeInputs(context)
        follower = Follower(context, None, blobs, ENVIRONMENTS, inputs, fetch, link.send_message)
        self.workers[name] = SimpleNamespace(link=link, follower=follower, workdir=context.workdir)
        start_thread(listen)

    def update(self, files, blobs_until_cut=None, **request):
        """Gives the head's answer, or None once the head has noticed the cut."""
        is_served = threading.Event()
        allowance = iter(range(1000 if blobs_until_cut is None else blobs_until_cut))

        def serve(link):
            try:
                self.updates.serve(link, {"code": files.name, "inputs": [], "key": "", **request})
            finally:
                is_served.set()

        def open_blob(name):
            if next(allowance, None) is None:
                raise ConnectionError
            return files.open_blob(name)

        with suppress(ConnectionError), closing(connect(serve)) as link:
            return send_wanted(link, open_blob)
        is_served.wait()
        return None

    def codes(self):
        for worker in self.workers.values():
            while not worker.follower.has_caught_up:
                worker.follower.check()
                time.sleep(0.001)
        return {files_in(each.workdir).name for each in (self.head, *self.workers.values())}


def files_in(folder):
    return FileTree.of_listing(Listing(folder, 1 << 20), folder.parent / "cache")


def random_project(folder, dice):
    for _ in range(12):
        file = folder / dice.choice("abc") / dice.choice("defg")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(dice.randrange(5)))
    (folder / "new").write_text(str(dice.random()))
    return files_in(folder)


@pytest.mark.parametrize("seed", range(12))
def test_all_nodes_have_the_old_code_or_the_new(tmp_path, seed):
    dice = random.Random(seed)
    world = World(tmp_path)
    for name in ("w1", "w2"):
        world.add_worker(name)
    with ThreadPoolExecutor() as pool:
        for step in range(10):
            (old,) = world.codes()
            new, other = (random_project(tmp_path / f"{name}{step}", dice) for name in "xy")
            fault = dice.choice(FAULTS) if world.workers else "worker joins"
            world.full = {dice.choice([*world.workers])} if fault == "disk full" else set()
            first = pool.submit(world.update, new, dice.randrange(2) if "cut" in fault else None)
            time.sleep(dice.random() / 100)
            if fault == "worker lost":
                world.workers.pop(dice.choice([*world.workers])).link.close()
            elif fault == "worker joins":
                world.add_worker(f"later{step}")
            elif fault == "two at once":
                assert world.update(other) == {"has_changed": True}
            has_failed = fault in ("client cut off", "disk full")
            assert (first.result() == {"has_changed": True}) != has_failed, fault
            (code,) = world.codes()
            allowed = [new.name, other.name] if fault == "two at once" else [new.name]
            assert code in ([old] if has_failed else allowed), fault
            assert code == world.updates.revision["code"]
    for worker in world.workers.values():
        worker.link.close()
    eventually(lambda: all(member.gone for member in world.members.all()))


@pytest.mark.parametrize(("mebibytes", "fits"), [(100, True), (200, False)])
def test_packages_that_would_fill_the_memory_of_a_node_with_no_disk_are_refused(
    tmp_path, monkeypatch, mebibytes, fits
):
    cgroup = SimpleNamespace(limit=1000 << 20, used=lambda: 600 << 20)
    monkeypatch.setattr(memory, "own_cgroups", lambda _: [cgroup])
    cluster = World(tmp_path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/large.py").write_text("")
    files = files_in(tmp_path / "new")
    more = {"key": "k", "added": [files.name], "added_bytes": mebibytes << 20}
    wanted = cluster.updates.revision | more
    answer = cluster.update(files, key="k", revision=wanted, based_on=["", "first"])
    assert ("need 400M of memory, and 350M is free" in answer.get("failure", "")) != fits
    assert (tmp_path / "head/packages/large.py").exists() == fits
