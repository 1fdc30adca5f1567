"""Works out the manifest of a tarball that has none, such as a user's own `conda pack`."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import zstandard

from launcher.build.artifact import MANIFEST_VERSION, UNPACKER_MAGIC, Manifest
from launcher.build.digests import CHUNK, sha256_of
from launcher.build.tarball import in_pages
from launcher.errors import ArtifactError
from launcher.files import read_versioned, write_json
from launcher.progress import step

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    UNPACKER_MAGIC: "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
}
_READERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "zstd": lambda f: zstandard.ZstdDecompressor().stream_reader(f, read_across_frames=True),
    "bzip2": bz2.open,
    "xz": lzma.open,
    "none": lambda file: file,
}
_LANDMARKS = {
    "python": re.compile(r"conda-meta/python-(\d[^-]*)-"),
    "ray": re.compile(r"lib/python[^/]+/site-packages/ray-(\d[^-/]*)\.dist-info"),
    "cuda": re.compile(r"conda-meta/(?:cuda-version|cudatoolkit)-(\d[^-]*)-"),
    "activate": re.compile(r"bin/(activate)$"),
    "unpack": re.compile(r"bin/(conda-unpack)$"),
}
_DAMAGE = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


def survey(path: Path, cache: Path) -> Manifest:
    sha256 = sha256_of(path, cache)
    known = cache / "surveys" / f"{sha256}.json"
    if known.exists():
        return read_versioned(known, Manifest, MANIFEST_VERSION, f"delete {known}")

    with path.open("rb") as file, step(f"Reading {path.name}"):
        start = file.read(512)
        compression = next((name for m, name in _MAGIC.items() if start.startswith(m)), "none")
        if compression == "none" and b"ustar" not in start:
            raise ArtifactError(f"{path} is not a tarball", hint="launcher build, or conda pack")
        file.seek(0)
        try:
            found, unpacked_size = _read_through(_READERS[compression](file))
        except _DAMAGE as error:
            raise ArtifactError(
                f"{path} is cut off or damaged", detail=str(error), hint="copy or pack it again"
            ) from None
    if not found.keys() >= {"python", "activate", "unpack"}:
        raise ArtifactError(
            f"{path} is not a whole conda-pack tarball of a Python environment",
            detail="it needs Python, bin/activate and bin/conda-unpack at its top level",
            hint="conda pack, without --arcroot or --dest-prefix",
        )
    if "ray" not in found:
        raise ArtifactError(f"{path} has no Ray", hint="pip install 'ray[default]', and pack again")
    manifest = Manifest(
        name=path.name.partition(".")[0],
        format="pack",
        compression=compression,
        sha256=sha256,
        size=path.stat().st_size,
        unpacked_size=unpacked_size,
        python=found["python"],
        ray=found["ray"],
        cuda=found.get("cuda"),
    )
    write_json(known, manifest)
    return manifest


def _read_through(stream: IO[bytes]) -> tuple[dict[str, str], int]:
    found: dict[str, str] = {}
    unpacked_size = 0
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            unpacked_size += in_pages(member.size)
            for key, pattern in _LANDMARKS.items():
                if match := pattern.match(member.name.removeprefix("./")):
                    found[key] = match[1]
    while stream.read(CHUNK):  # the checksum comes last
        pass
    return found, unpacked_size
