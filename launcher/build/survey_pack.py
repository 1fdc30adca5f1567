"""Reads a conda-pack tarball through, to learn what it holds and that it is whole."""

from __future__ import annotations

import bz2
import gzip
import itertools
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import zstandard
from packaging.utils import canonicalize_name

from launcher.build.artifact import UNPACKER_MAGIC, Contents, Package
from launcher.build.digests import CHUNK
from launcher.build.tarball import in_pages
from launcher.errors import ArtifactError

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
_CONDA_PACKAGE = re.compile(r"conda-meta/(.+)-([^-]+)-[^-]+\.json")
_DISTRIBUTION = re.compile(r"lib/python[^/]+/site-packages/([^-/]+)-([^-/]+)\.dist-info")
_DAMAGE = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


def is_oci_archive(path: Path) -> bool:
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as tar:
        for member in itertools.islice(tar, 3):
            if re.match(r"(\./)?(oci-layout|blobs|index\.json)(/|$)", member.name):
                return True
    return False


def survey_pack(path: Path, start: bytes) -> Contents:
    compression = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), "none")
    if compression == "none" and b"ustar" not in start:
        raise ArtifactError(f"{path} is not a tarball or a SIF", hint="launcher build")
    try:
        with path.open("rb") as file:
            names, unpacked_size = _read_through(_READERS[compression](file))
    except _DAMAGE as error:
        raise ArtifactError(
            f"{path} is cut off or damaged", detail=str(error), hint="copy or pack it again"
        ) from None

    conda = {m[1]: m[2] for m in map(_CONDA_PACKAGE.fullmatch, names) if m}
    python = {canonicalize_name(m[1]): m[2] for m in map(_DISTRIBUTION.match, names) if m}
    if "python" not in conda or not {"bin/activate", "bin/conda-unpack"} <= set(names):
        raise ArtifactError(
            f"{path} is not a whole conda-pack tarball of a Python environment",
            detail="it needs Python, bin/activate and bin/conda-unpack at its top level",
            hint="conda pack, without --arcroot or --dest-prefix",
        )
    ray = python.get(canonicalize_name("ray"))
    if not ray:
        raise ArtifactError(f"{path} has no Ray", hint="pip install 'ray[default]', and pack again")
    packages = [Package(name, conda[name], "conda") for name in sorted(conda)]
    packages += [Package(name, python[name], "pip") for name in sorted(python) if name not in conda]
    return Contents(
        name=path.name.partition(".")[0],
        format="pack",
        compression=compression,  # type: ignore[arg-type]
        unpacked_size=unpacked_size,
        python=conda["python"],
        ray=ray,
        cuda=conda.get("cuda-version") or conda.get("cudatoolkit"),
        packages=tuple(packages),
    )


def _read_through(stream: IO[bytes]) -> tuple[list[str], int]:
    names, unpacked_size = [], 0
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            names.append(member.name.removeprefix("./"))
            unpacked_size += in_pages(member.size)
    while stream.read(CHUNK):  # the checksum comes last
        pass
    return names, unpacked_size
