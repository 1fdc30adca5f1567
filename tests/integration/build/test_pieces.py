"""Artifacts that are assembled from cached pieces, on a small tree with awkward files."""

import errno
import hashlib
import os
import random
import shutil
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import eventually, output_of

import launcher
from launcher.build import toolbox
from launcher.build.artifact import Artifact, Contents, copy_into
from launcher.build.build_cache import cached, scratch_folder
from launcher.build.formats import oci, pack, sif, squashfs
from launcher.build.formats.oci_archive import OciArchive
from launcher.build.formats.rootfs import Image, System
from launcher.build.formats.tarball import Folder, Link, Text
from launcher.build.joining import Joiner
from launcher.build.tree.install import Tree
from launcher.build.tree.packages import Ownership
from launcher.staging.batches import batch_settings
from launcher.staging.shell_code import shell_settings
from launcher.util import paths
from launcher.util.piece_store import PieceStore

SITE = "lib/python3.12/site-packages"
FORMATS = ["pack", "sif", "oci"]
SYSTEM = {"tmp": Folder(0o1777), "bin": Link("usr/bin"), "usr/bin/tool": Text("#!", 0o755)}


def noise(seed, size):
    return random.Random(seed).randbytes(size)


PACKAGES = {
    "large": {"large/it's $(a)\nlib.so": noise(1, 700_001), "large/even": noise(2, 1 << 19)},
    "many": {f"many/{'n' * 90}{number}": noise(number, 3000) for number in range(700)},
    "odd": {"odd/empty": b"", "odd/\udcff": b"x", "odd/zeros": bytes(300_000), "odd/a": b"x"},
}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pack, "_SLICE", 200_000)
    monkeypatch.setattr(squashfs, "_PIECE", 300_000)
    monkeypatch.setattr("launcher.staging.batches._MERGED_SIZE", 100_000)
    monkeypatch.setattr(sif.apptainer, "find_apptainer", lambda: None)  # the tree has no Ray


def write_tree(root, packages):
    (root / "bin/nothing-in-it").mkdir(parents=True)
    (root / "bin/python").symlink_to("/usr/bin/true")
    for name, files in packages.items():
        listed = "".join(f'"{file}",,\n' for file in files).encode(errors="surrogateescape")
        for file, data in {**files, f"{name}-1.dist-info/RECORD": listed}.items():
            (root / SITE / file).parent.mkdir(parents=True, exist_ok=True)
            (root / SITE / file).write_bytes(data)
            (root / SITE / file).chmod(0o755 if file.endswith(".so") else 0o644)
    return root


@pytest.fixture
def build(tmp_path, downloads):
    """Builds packages as `launcher build` does once they are installed."""

    def build(packages, cache="cache", output="dist", formats=FORMATS):
        cache = tmp_path / cache / "launcher"
        cache.mkdir(parents=True, exist_ok=True)
        if not (cache / "tools").exists():
            toolbox.installed("zstd", downloads)
            (cache / "tools").symlink_to(toolbox.installed("tools", downloads).parent)

        def make(targets, work):
            for target in targets.values():
                target.begin_as_last_time()
            root = write_tree(work / "env", packages)
            found = Ownership(root).packages()
            contents = Contents(name="tiny", format="pack")
            image = Image(System("tiny", lambda: SYSTEM), root, found, contents, {})
            writers = {
                "pack": lambda: pack.assemble_pack(
                    Tree(root, {}, None, []), found, contents, cache
                ),
                "sif": lambda: sif.assemble_sif(image, cache),
                "oci": lambda: oci.assemble_oci(image, cache),
            }
            for format, target in targets.items():
                target.assemble(writers[format](), work, lambda: None)

        key = hashlib.sha256(ascii(packages).encode()).hexdigest()[:32]
        built = cached(key, "tiny", formats, cache, make, output and tmp_path / output)
        for artifact in built if output else ():
            assert (
                hashlib.sha256(artifact.path.read_bytes()).hexdigest() == artifact.manifest.sha256
            )
        return dict(zip(formats, built, strict=True))

    return build


def hashes(built):
    return {format: artifact.manifest.sha256 for format, artifact in built.items()}


def variant(number):
    return {**PACKAGES, "extra": {"extra.py": noise(number, 1000)}}


def assert_same_files(root, expected):
    assert output_of("diff", "-r", "--no-dereference", root / "lib", expected / "lib") == ""
    assert os.readlink(root / "bin/python") == "/usr/bin/true"
    assert (root / "bin/nothing-in-it").is_dir()
    executable = {
        path.name
        for path in (root / "lib").rglob("*")
        if path.is_file() and os.stat(path).st_mode & 0o100
    }
    assert executable == {"it's $(a)\nlib.so"}


def test_other_tools_read_each_format(build, tmp_path, downloads):
    built = build(PACKAGES)
    expected = write_tree(tmp_path / "expected", PACKAGES)
    tools, zstd = (toolbox.installed(name, downloads) / "bin" for name in ("tools", "zstd"))
    for format in ("pack", "oci"):
        (tmp_path / format).mkdir()
    output_of("tar", "-I", zstd / "zstd", "-xf", built["pack"].path, "-C", tmp_path / "pack")
    output_of(tools / "unsquashfs", "-o", "32768", "-d", tmp_path / "sif", built["sif"].path)
    with tarfile.open(built["oci"].path) as archive:
        for layer in OciArchive(built["oci"].path).manifest["layers"]:
            blob = archive.extractfile("blobs/" + layer["digest"].replace(":", "/")).read()
            subprocess.run(["tar", "-xzC", tmp_path / "oci"], input=blob, check=True)
    for root in ("pack", "sif/opt/env", "oci/opt/env"):
        assert_same_files(tmp_path / root, expected)
    assert (tmp_path / "sif/bin/tool").read_text() == "#!"


def test_the_bytes_do_not_depend_on_earlier_builds(build):
    same_size = {**PACKAGES, "odd": {**PACKAGES["odd"], "odd/a": b"y"}}
    seen = [hashes(build(each)) for each in (variant(1), same_size, {"odd": PACKAGES["odd"]})]
    after_others = hashes(build(PACKAGES))
    assert after_others == hashes(build(PACKAGES, cache="empty", output="other"))
    assert all(after_others[format] != each[format] for each in seen for format in FORMATS)


@pytest.mark.parametrize("part", ["pieces", "piece-keys"])
@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda _: b""], ids=["altered", "cut"])
def test_a_damaged_cache_is_mended(build, tmp_path, caplog, part, damage):
    expected = hashes(build(variant(1), cache="empty", output=None))
    first = hashes(build(PACKAGES, output=None))
    for file in sorted((tmp_path / "cache/launcher" / part).iterdir())[::2]:
        file.write_bytes(damage(file.read_bytes()))
    assert hashes(build(variant(1))) == expected
    assert hashes(build(PACKAGES)) == first
    assert "damaged" in caplog.text


def test_builds_at_once_share_a_cache(build):
    alone = [hashes(build(variant(number), cache="alone", output=None)) for number in range(3)]
    build({}, output=None)
    with ThreadPoolExecutor() as pool:
        together = pool.map(lambda n: hashes(build(variant(n), output=f"dist-{n}")), range(3))
    assert list(together) == alone


def room_of(folder):
    return int(output_of("du", "-sb", folder).split()[0])


@pytest.mark.parametrize("format", ["pack", "sif"])
def test_ten_variants_take_little_more_room_than_one_and_gc_gives_it_back(
    build, tmp_path, monkeypatch, format
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    site = paths.state_dir() / "local"
    cache = paths.cache_dir()
    rooms = []
    for number in range(10):
        copy = copy_into(build(variant(number), output=None, formats=[format])[format], site, cache)
        rooms.append(room_of(site))
    assert rooms[-1] < 1.5 * rooms[0]

    (site / "runs/live/runtime").mkdir(parents=True)
    (site / "runs/live/runtime/node.env").write_text(f"sha256={copy.manifest.sha256}\n")
    assert launcher.gc("local") == []
    for path in [*site.rglob("*"), *cache.glob("[bp]*/*")]:
        os.utime(path, (time.time() - 20 * 86400,) * 2)
    planned = launcher.gc("local", dry_run=True)
    cleared = launcher.gc("local")
    assert [(each.kind, each.name) for each in cleared] == [(p.kind, p.name) for p in planned]
    assert {path.name for path in copy.store.iterdir()} == {p.sha256 for p in copy.manifest.pieces}
    assert [*cache.glob("piece*/*"), *cache.glob("builds/*")] == []


def stage(artifact, folder, downloads, workers=5):
    """Runs a node's own script. Gives the result, and why it refused a piece if it did."""
    (folder / "node").mkdir(parents=True)
    (folder / "node/zstd").symlink_to(toolbox.installed("zstd", downloads))
    (folder / "node.env").write_bytes(
        os.fsencode(shell_settings(**batch_settings(artifact.manifest)))
    )
    prefix = folder / "node/staged"
    if artifact.manifest.format == "pack":
        prefix.mkdir()
    places = [folder / "node.env", folder / "node", prefix, artifact.path, artifact.store or ""]
    done = subprocess.run(
        ["bash", paths.shipped("scripts") / "stage/pieces.sh", *places, str(workers)]
    )
    refusal = (folder / "node/bad-piece").read_text() if done.returncode else ""
    return prefix, refusal


@pytest.mark.parametrize("format", ["pack", "sif"])
def test_a_node_stages_pieces_side_by_side_and_verifies_each(build, tmp_path, downloads, format):
    whole = build(PACKAGES, formats=[format])[format]
    in_pieces = copy_into(whole, tmp_path / "it's a site", tmp_path / "cache")
    expected = write_tree(tmp_path / "expected", PACKAGES)
    for name, artifact in (("whole", whole), ("pieces", in_pieces)):
        staged, refusal = stage(artifact, tmp_path / name, downloads)
        assert refusal == ""
        if format == "sif":
            assert staged.read_bytes() == whole.path.read_bytes()
        else:
            assert_same_files(staged, expected)

    for number, piece in enumerate(whole.manifest.pieces[::3]):
        file = in_pieces.store / piece.sha256
        file.write_bytes(file.read_bytes()[:-1])
        assert f"not {piece.sha256}" in stage(in_pieces, tmp_path / f"cut-{number}", downloads)[1]
        copy_into(whole, tmp_path / "it's a site", tmp_path / "cache")
    assert stage(in_pieces, tmp_path / "mended", downloads)[1] == ""
    file.unlink()
    assert "is missing" in stage(in_pieces, tmp_path / "purged", downloads)[1]
    cut = Artifact(shutil.copy(whole.path, tmp_path / "cut"), whole.manifest)
    os.truncate(cut.path, whole.manifest.size - 1)
    assert "has the SHA-256" in stage(cut, tmp_path / "short", downloads)[1]


def test_tars_side_by_side_do_not_race_to_make_a_folder(build, tmp_path, downloads):
    size = 150_000  # too large for two packages to share a batch
    sharing = {
        name: {f"d{number}/a/b/{name}": b"" for number in range(300)} | {name: noise(name, size)}
        for name in "vwxyz"
    }
    artifact = build(sharing, formats=["pack"])["pack"]
    expected = write_tree(tmp_path / "expected", sharing)
    for attempt in range(8):
        staged, refusal = stage(artifact, tmp_path / str(attempt), downloads)
        assert refusal == ""
        assert output_of("diff", "-r", staged / "lib", expected / "lib") == ""


def test_a_small_package_seldom_changes_the_start_of_a_sif(build):
    """That lets the hash of the last build's pieces count for the next."""
    built = [build(variant(0) | {"more": {"m.py": noise(0, n)}}, formats=["sif"]) for n in range(6)]
    manifests = [each["sif"].manifest for each in built]
    assert len({manifest.sha256 for manifest in manifests}) == 6
    assert len({manifest.pieces[0] for manifest in manifests}) <= 2


def test_a_full_output_disk_is_not_taken_for_the_caches(tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device", str(tmp_path / "dist/tiny.sif"))
    with pytest.raises(OSError, match="dist/tiny"), scratch_folder(tmp_path / "cache/builds/a/w"):
        raise full


@pytest.mark.parametrize("guessed", ["", "abc", "ab", "abcd", "adc", "dddd"])
def test_what_was_written_ahead_on_a_guess_never_shows_in_the_file(tmp_path, guessed):
    store = PieceStore(tmp_path / "pieces", tmp_path)
    data = {name: noise(name, 5000 + ord(name)) for name in "abcd"}
    pieces = {name: store.add(contents) for name, contents in data.items()}
    file = tmp_path / "joined"
    joiner = Joiner(store)
    joiner.guess([pieces[name] for name in guessed], file)
    ahead = b"".join(map(data.get, guessed))
    eventually(lambda: file.exists() and file.read_bytes() == ahead)
    sha256 = joiner.join([pieces[name] for name in "abc"], file, lambda _: None)
    assert file.read_bytes() == data["a"] + data["b"] + data["c"]
    assert sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
