"""Solves and installs the pip half of an environment, through uv."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import uv
from packaging import tags
from packaging.utils import parse_wheel_filename

from launcher import tools
from launcher.build.conda import GLIBC_MINOR
from launcher.build.digests import sha256_of
from launcher.build.lockfile import PipPackage
from launcher.build.provided import Distribution
from launcher.build.spec import Spec
from launcher.errors import BuildError
from launcher.progress import log


def solve(
    spec: Spec,
    python: str,
    provided: Sequence[Distribution],
    keep: Sequence[PipPackage],
    cache: Path,
) -> tuple[PipPackage, ...]:
    """What pip must add to the conda packages. It may replace none of them."""
    if not spec.pip.requirements:
        return ()
    with tempfile.TemporaryDirectory(prefix="launcher-lock-") as name:
        work = Path(name)
        stubs = [f"{d.name} @ {d.write_stub(work).as_uri()}" for d in provided]
        _write_lines(work / "wanted.in", [*spec.pip.header(), *spec.pip.requirements])
        _write_lines(work / "limits.in", [*spec.pip.constraints, *stubs])
        # uv prefers the versions that it finds in its output file.
        _write_lines(work / "pins.txt", [f"{p.name}=={p.version}" for p in keep])
        command = ["compile", "wanted.in", "--python", sys.executable, "--python-version", python]
        command += ["--constraints", "limits.in"]
        command += ["--prerelease", "allow"] if "--pre" in spec.pip.options else []
        try:
            _uv(spec, [*command, "-o", "pins.txt", "--no-annotate"], work, cache, "resolve")
            _uv(spec, [*command, "-c", "pins.txt", "-o", "pylock.toml"], work, cache, "resolve")
        except BuildError as error:
            raise _naming_conda(error, provided) from None
        resolved = msgspec.toml.decode((work / "pylock.toml").read_bytes()).get("packages", [])
        from_conda = {d.name for d in provided}
        ranks, folders = _tag_ranks(python), spec.pip.local_folders()
        return tuple(
            _one_file(p, ranks, work, folders) for p in resolved if p["name"] not in from_conda
        )


def install(
    spec: Spec, packages: Sequence[PipPackage], folder: Path, cache: Path, foreign: str = ""
) -> None:
    """`foreign` is the version of the folder's Python, if this machine may be unable to run it."""
    if not packages:
        return
    with tempfile.TemporaryDirectory(prefix="launcher-install-") as name:
        pins = [f"{p.name}=={p.version} --hash=sha256:{p.sha256}" for p in packages]
        _write_lines(Path(name, "locked.txt"), [*spec.pip.header(), *pins])
        command = ["install", "-r", "locked.txt", "--python", str(folder / "bin/python")]
        if foreign:
            library = folder / f"lib/python{foreign.rpartition('.')[0]}/site-packages"
            command[-1:] = [sys.executable, "--python-version", foreign, "--target", str(library)]
        command += ["--require-hashes", "--no-deps", "--no-installer-metadata"]
        command += ["--link-mode", "hardlink", "--no-compile-bytecode"]
        _uv(spec, command, Path(name), cache, "install")


def _uv(spec: Spec, arguments: list[str], work: Path, cache: Path, verb: str) -> None:
    env = dict(os.environ, SOURCE_DATE_EPOCH="315532800")
    if "PIP_INDEX_URL" in env:
        env.setdefault("UV_INDEX_URL", env["PIP_INDEX_URL"])
    common = ["--python-platform", f"x86_64-manylinux_2_{GLIBC_MINOR}", "--no-python-downloads"]
    # The file was written for pip, which takes the best version from any of its indexes.
    common += ["--index-strategy", "unsafe-best-match", "--cache-dir", str(cache / "uv")]
    common += ["--no-index"] if "--no-index" in spec.pip.options else []
    tools.run(
        [uv.find_uv_bin(), "pip", *arguments, *common, "--quiet", "--color", "never"],
        error=BuildError,
        failure=f"cannot {verb} the pip packages in {spec.path}",
        env=env,
        cwd=work,
    )


def _write_lines(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _naming_conda(error: BuildError, provided: Sequence[Distribution]) -> BuildError:
    """uv knows the conda packages only as stubs, so say whose versions those are."""
    words = set(re.findall(r"[a-z0-9][a-z0-9-]*(?=[<>=!~\[])", error.detail))
    clashing = [d for d in provided if d.name in words]
    if not clashing:
        return error
    facts = [f"conda provides {d.name} {d.version} (package {d.conda_name})" for d in clashing]
    return BuildError(
        error.message,
        detail="\n".join([*facts, error.detail]),
        hint="pin the conda package to a version that pip accepts, or list it in one section only",
    )


def _tag_ranks(python: str) -> dict[tags.Tag, int]:
    """The wheel tags that a compute node can run, best first."""
    version = tuple(int(part) for part in re.findall(r"\d+", python)[:2])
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


def _one_file(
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
