"""Picks, of a release's files, the one that a compute node is to get."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename

from launcher.build.conda.solve import GLIBC_MINOR
from launcher.build.digests import sha256_of
from launcher.build.lock.lockfile import PipPackage
from launcher.errors import BuildError
from launcher.node.setting import release_of
from launcher.progress import log


def tag_ranks(python: str) -> dict[tags.Tag, int]:
    """The wheel tags that a compute node can run, best first."""
    version = release_of(python)
    interpreter = f"cp{version[0]}{version[1]}"
    legacy = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
    platforms = [
        f"{name}_x86_64"
        for minor in range(GLIBC_MINOR, 4, -1)
        for name in (f"manylinux_2_{minor}", legacy.get(minor))
        if name
    ] + ["linux_x86_64"]
    ordered = [
        *tags.cpython_tags(version, [interpreter, f"{interpreter}m"], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(ordered)}


def one_file(
    entry: dict[str, Any], ranks: dict[tags.Tag, int], work: Path, folders: list[Path]
) -> PipPackage:
    def location(file: dict[str, Any]) -> str:
        return unquote(urlsplit(file["url"]).path) if "url" in file else str(file["path"])

    def rank(wheel: dict[str, Any]) -> int:
        wheel_tags = parse_wheel_filename(Path(location(wheel)).name)[3]
        return min(ranks.get(tag, len(ranks)) for tag in wheel_tags)

    label = f"{entry['name']} {entry.get('version', '')}"
    wheels = [wheel for wheel in entry.get("wheels", []) if rank(wheel) < len(ranks)]
    file = min(wheels, key=rank) if wheels else entry.get("sdist")
    if not file:
        raise BuildError(f"{label} has no file on an index for Linux x86-64")
    if not wheels:
        log.warning("%s has no wheel: it is built from source, so its bytes may vary", label)
    sha256 = file.get("hashes", {}).get("sha256")
    local = False
    if file.get("url", "file:").startswith("file:"):
        path = work / location(file)
        sha256, local = sha256_of(path), path.parent.resolve() in folders
    if not sha256:
        hint = "download it into ./wheels, and list `--find-links wheels`"
        raise BuildError(f"the index gives no SHA-256 for {label}", hint=hint)
    return PipPackage(entry["name"], entry["version"], Path(location(file)).name, sha256, local)
