"""Writes a tree as a conda-pack tarball that carries its own decompressor."""

from __future__ import annotations

import io
from pathlib import Path

from conda_pack import File
from conda_pack.core import Packer
from msgspec.structs import replace

from launcher.build import toolbox
from launcher.build.artifact import Contents, unpacker_frame
from launcher.build.formats.tarball import Tarball, compressing
from launcher.build.tree.install import PREFIX, Tree, walk
from launcher.util.progress import step

_UNPACKER_FILES = ("bin/zstd", "lib/libzstd.so.1", "lib/libz.so.1")


def write_pack(tree: Tree, contents: Contents, output: Path, cache: Path) -> Contents:
    zstd = toolbox.installed("zstd", cache)
    sizes = {name: (tree.root / name).lstat().st_size for name in walk(tree.root)}
    with output.open("wb") as file, step("Packing", sum(sizes.values())) as advance:
        file.write(unpacker_frame(_unpacker(zstd)))
        file.flush()
        # zstd's output is the same for any number of threads.
        with compressing([zstd / "bin/zstd", "-6", "-T4", "-qc"], output, file) as tarball:
            packer = Packer(PREFIX, tarball)
            for name, size in sizes.items():
                packer.add(_as_conda_pack_file(tree, name))
                advance(size)
            packer.finish()
    return replace(contents, format="pack", compression="zstd", unpacked_size=tarball.unpacked_size)


def _as_conda_pack_file(tree: Tree, name: str) -> File:
    """Tells conda-pack whether to relocate a file. By default it would read and list them all."""
    path = tree.root / name
    if name in tree.relocatable:
        return tree.relocatable[name]
    if name.startswith("bin/") and path.is_file() and not path.is_symlink():
        shebang = f"#!{PREFIX}/".encode()
        with path.open("rb") as file:
            if file.read(len(shebang)) == shebang:
                return File(str(path), name, file_mode="text", prefix_placeholder=PREFIX)
    return File(str(path), name)


def _unpacker(zstd: Path) -> bytes:
    """Returns a tar file of zstd and its libraries, for a node that has no zstd."""
    buffer = io.BytesIO()
    tarball = Tarball(buffer)
    for name in _UNPACKER_FILES:
        tarball.add((zstd / name).resolve(), name)
    tarball.finish()
    return buffer.getvalue()
