"""An input's way to a site and on to a node, with this machine's bash as the site's."""

import io
import os
import random
import shutil
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from launcher.errors import ClusterError, ConfigError
from launcher.hosts.local import LocalHost
from launcher.inputs import members, scanning, site_store, upload
from launcher.inputs.delivery import Inputs
from launcher.inputs.sources import parse_inputs
from launcher.node.inputs import copying
from launcher.node.protocol.errors import NodeError
from launcher.node.protocol.inputs import StoredInput
from launcher.util.paths import shell_code

SLICE = 4096
ODD_NAMES = [
    "a",
    "a b",
    "a.b",
    "-C",
    "*",
    "[x]",
    "a\\b",
    "it's",
    "$(x)",
    "\n",
    "é",
    "\udce9",
    "n" * 120,
]


class Site(LocalHost):
    """Counts what it is sent. `before_call` can play a fault."""

    def __init__(self, folder):
        self.folder, self.data, self.root = folder, folder / "data", folder / "site"
        self.data.mkdir()
        self.received = []
        self.before_call = lambda script: None

    def output(self, script, *arguments, data=b""):
        self.before_call(script.rpartition("&& ")[2])
        self.received.append(len(data))
        return super().output(script, *arguments, data=data)

    def write_files(self, files):
        for name, contents in files.items():
            (self.data / name).parent.mkdir(parents=True, exist_ok=True)
            (self.data / name).write_bytes(contents)

    def send(self, machine="laptop", earlier=None, **options):
        self.received.clear()
        planned = [earlier] if earlier else parse_inputs([str(self.data)], [], None)
        inputs = Inputs(planned, self.folder / machine, **options)
        (self.last,) = inputs.deliver(site_store.SiteStore(self, self.root))
        return self.last

    @property
    def copy(self):
        return StoredInput(self.root, self.last.sha256).files / "data"

    def on_node(self):
        files = self.folder / "node"
        copying.remove_copy(files)
        copying.copy_input(msgspec.to_builtins(self.last), copying.PieceSource(self.root), files)
        return files / "data"

    def require_same_everywhere(self):
        assert contents_of(self.copy) == contents_of(self.on_node()) == contents_of(self.data)

    def gc(self, dry_run=""):
        code = shell_code("site/inputs.sh", "site/snapshot.sh", "site/thinning.sh", "site/gc.sh")
        result = self.shell(code, self.root, -1, dry_run)
        assert not result.stderr
        return [line.split()[0] for line in result.text.split("\0") if line]


def contents_of(top):
    found = {}
    for path in top.rglob("*"):
        if path.is_symlink():
            facts = os.path.relpath(path.resolve(), top)
        else:
            facts = path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100)
        found[str(path.relative_to(top))] = facts
    return found


def damage(file):
    file.chmod(0o644)
    with file.open("r+b") as opened:
        opened.seek(600)
        opened.write(b"damage")
    os.utime(file, (2e9, 2e9))  # the clock may not have moved since the seal


@pytest.fixture
def site(tmp_path, monkeypatch):
    for module in (members, site_store, copying):
        monkeypatch.setattr(module, "SLICE", SLICE)
    monkeypatch.setattr(upload, "_LARGEST_MEMBER", SLICE)
    monkeypatch.setattr(upload, "_MEMBERS_PER_PIECE", 64)
    monkeypatch.setattr("launcher.node.protocol.trees._SETTLED_SECONDS", 0)
    return Site(tmp_path)


@pytest.fixture
def filled(site):
    chance = random.Random(0)
    site.write_files({f"{n % 7}/{n}": chance.randbytes(2000) for n in range(400)})
    site.write_files({"large": chance.randbytes(10 * SLICE + 1)})
    return site


@pytest.mark.parametrize("seed", range(4))
def test_after_any_changes_the_site_and_a_node_have_the_same_files(site, seed):
    chance = random.Random(seed)
    for _ in range(5):
        for _ in range(12):
            path = site.data.joinpath(*chance.choices(ODD_NAMES, k=chance.randint(1, 2)))
            if not path.parent.is_dir() or path.parent.is_symlink():
                path = path.parent
            subprocess.run(["rm", "-rf", "--", path], check=True)
            kind = chance.choice(["file", "file", "program", "large", "folder", "link", "nothing"])
            if kind == "folder":
                path.mkdir()
            elif kind == "link":
                path.symlink_to(site.data / "missing")
            elif kind != "nothing":
                size = chance.randint(0, 3 * SLICE if kind == "large" else 600)
                path.write_bytes(chance.randbytes(size))
                path.chmod(0o755 if kind == "program" else 0o644)
        sent = site.send()
        site.require_same_everywhere()
    assert site.send("another machine") == sent


def test_the_quick_header_is_the_one_that_tarfile_writes():
    chance = random.Random(0)
    for _ in range(300):
        name = "/".join(chance.choices(ODD_NAMES, k=chance.randint(1, 3)))
        size = chance.randrange(1 << 22)
        header = members._file_header(name, 0o444, size)
        assert header == members._header(name, tarfile.REGTYPE, 0o444, size)
        with tarfile.open(fileobj=io.BytesIO(header), mode="r:", encoding="utf-8") as tar:
            assert (tar.firstmember.name, tar.firstmember.size) == (name, size)


def test_nobody_may_write_to_a_copy(filled):
    filled.send()
    for top in (filled.copy, filled.on_node()):
        assert not any(path.stat().st_mode & 0o222 for path in [top, *top.rglob("*")])


def test_only_what_has_changed_is_sent(filled):
    first = filled.send()
    whole = sum(filled.received)
    assert (filled.send(), filled.received) == (first, [0])
    filled.write_files({f"{n % 7}/{n}": bytes(2000) for n in range(0, 400, 100)})
    with (filled.data / "large").open("r+b") as file:
        file.seek(5 * SLICE)
        file.write(b"new")
    assert filled.send().sha256 != first.sha256
    assert sum(filled.received) < 0.03 * whole
    filled.require_same_everywhere()
    earlier = StoredInput(filled.root, first.sha256).files / "data"
    assert (earlier / "0/0").read_bytes() != bytes(2000)
    assert b"new" not in (earlier / "large").read_bytes()


def test_touched_files_and_another_machine_send_nothing_and_keep_the_copy(filled):
    first = filled.send()
    inodes = [(filled.copy / name).stat().st_ino for name in ("large", "0/0")]
    for path in filled.data.rglob("*"):
        os.utime(path)
    for machine in ("laptop", "another machine"):
        assert filled.send(machine) == first
        assert sum(filled.received) == StoredInput(filled.root, first.sha256).parts.stat().st_size
        assert inodes == [(filled.copy / name).stat().st_ino for name in ("large", "0/0")]


@pytest.mark.parametrize("function", ["put_tar", "put_slice"])
def test_an_interrupted_upload_resumes(filled, function):
    allowance = threading.Semaphore(4)

    def cut(call):
        if call.startswith(function) and not allowance.acquire(blocking=False):
            raise OSError("the connection broke")

    filled.before_call = cut
    with pytest.raises(ClusterError, match="the connection broke"):
        filled.send()
    assert not list(filled.root.glob("inputs/*"))
    arrived = sum(filled.received)  # calls of the other kind may have been under way too
    filled.before_call = lambda call: None
    filled.send()
    resumed = sum(filled.received)
    filled.require_same_everywhere()
    copying.remove_copy(filled.root)
    filled.send()
    assert arrived > 0
    assert resumed == sum(filled.received) - arrived


def test_twenty_runs_that_start_at_once_share_one_copy(filled):
    with ThreadPoolExecutor(20) as pool:
        sent = set(pool.map(filled.send, ["laptop", "another machine"] * 10))
    assert len(sent) == len(list(filled.root.glob("inputs/*"))) == 1
    filled.require_same_everywhere()


@pytest.mark.parametrize("is_large", [False, True])
def test_a_damaged_piece_is_noticed_by_a_node_and_sent_again(filled, is_large):
    first = filled.send()
    whole = sum(filled.received)
    large = (filled.copy / "large").stat().st_ino
    pieces = sorted(filled.root.glob("pieces/*"))
    damage(next(each for each in pieces if (each.stat().st_ino == large) == is_large))
    with pytest.raises(NodeError, match="is missing or damaged"):
        filled.on_node()
    assert filled.send() == first
    assert 0 < sum(filled.received) < whole / 2
    filled.require_same_everywhere()


def test_a_repeated_run_gets_its_input_from_the_pieces_or_the_source_or_an_error(filled):
    first = filled.send()
    original = contents_of(filled.data)
    filled.write_files({"0/0": bytes(2000)})
    copying.remove_copy(filled.copy / "3")
    os.utime(filled.copy, (2e9, 2e9))
    assert filled.send(earlier=first) == first
    assert contents_of(filled.copy) == original

    copying.remove_copy(filled.root)
    with pytest.raises(ClusterError, match=r"no longer has the input data.*\n.*other files now"):
        filled.send(earlier=first)
    filled.write_files({"0/0": original["0/0"][0]})
    assert filled.send(earlier=first) == first
    filled.require_same_everywhere()

    copying.remove_copy(filled.root)
    shutil.rmtree(filled.data)
    with pytest.raises(ClusterError, match="there is no input"):
        filled.send(earlier=first)


def test_a_damaged_memory_leaves_no_deleted_file_behind(filled):
    filled.send()
    (filled.data / "6/6").unlink()
    os.truncate(next(filled.folder.glob("laptop/digests/*.rows")), 100)
    filled.send()
    filled.require_same_everywhere()


def test_a_site_without_hard_links_gets_a_copy_of_a_large_file(filled, monkeypatch):
    (filled.folder / "ln").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(filled.folder), prepend=":")
    filled.send()
    assert (filled.copy / "large").stat().st_nlink == 1
    filled.require_same_everywhere()


@pytest.mark.parametrize("name", ["0/0", "large", "new"])
def test_an_input_that_changes_while_it_is_read_is_refused(filled, name):
    filled.before_call = lambda call: filled.write_files({name: bytes(3 * SLICE)})
    with pytest.raises(ConfigError, match=f"data(/{name})? changed while it was being read"):
        filled.send()
    assert not list(filled.root.glob("inputs/*"))


def test_a_file_that_changes_between_two_slices_is_named(filled):
    files = scanning.InputFiles(str(filled.data), "data")
    *_, entry = scanning.Scan(files).entries()
    slices = members.slices_of(files, entry)
    next(slices)
    filled.write_files({"large": bytes(20 * SLICE)})
    with pytest.raises(ConfigError, match="data/large changed while it was being read"):
        next(slices)


def test_a_link_to_the_outside_and_a_pipe_are_refused_before_anything_is_sent(filled):
    (filled.data / "3/out").symlink_to("../../elsewhere")
    with pytest.raises(ConfigError, match=r"3/out is a link to .*elsewhere, which is outside"):
        filled.send()
    (filled.data / "3/out").unlink()
    os.mkfifo(filled.data / "pipe")
    with pytest.raises(ConfigError, match="pipe is a pipe"):
        filled.send()
    assert not filled.root.exists()


def test_a_file_of_secrets_is_left_out_under_any_of_its_names(site):
    site.write_files({".env": b"KEY=secret", "kept": b"x"})
    os.link(site.data / ".env", site.data / "twin")
    site.send(secret_files=[site.data / ".env"])
    assert list(contents_of(site.copy)) == ["kept"]
    assert not any(b"secret" in piece.read_bytes() for piece in site.root.glob("pieces/*"))


def test_gc_takes_an_input_and_its_pieces_only_once_no_live_run_has_it(filled):
    old = filled.send()
    filled.write_files({"0/0": b"new", "large": bytes(2 * SLICE)})
    new = filled.send()
    cluster = filled.root / "clusters/dev/1"
    (cluster / "attempts/1").mkdir(parents=True)
    (cluster / "plan.json").write_text("{}")
    (cluster / "revision.json").write_text(f'"sha256": "{new.sha256}"')
    assert filled.gc(dry_run="1") == filled.gc() == ["input", "pieces"]
    assert not StoredInput(filled.root, old.sha256).folder.exists()
    filled.require_same_everywhere()
    (cluster / "attempts/1/ended.json").touch()
    assert filled.gc() == ["input", "pieces"]
    assert not list(filled.root.glob("[ip]*/*"))
