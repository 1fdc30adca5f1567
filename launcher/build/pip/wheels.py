"""Builds the wheel of a folder, a commit or an archive, from a copy and with its locked tools."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from launcher.build.lock.lockfile import TREE, PipPackage
from launcher.build.pip import git, sources
from launcher.build.pip.indexes import Indexes, run_uv
from launcher.build.spec.environment import Spec

# The copy that is built has no history, so tools that would ask git are told the locked version.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
    "PBR_VERSION",
)


def write_uv_settings(spec: Spec, folder: Path) -> None:
    """Writes the project's build settings where uv finds them, if it runs in `folder`."""
    (folder / "uv.toml").write_bytes(msgspec.toml.encode(spec.pip.project.build))


def build_wheel(
    spec: Spec,
    package: PipPackage,
    python: Path,
    folder: Path,
    cache: Path,
    flags: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Path:
    """Returns the wheel, which is somewhere below `folder`. Raises BuildError."""
    file = sources.locked_file(spec, package, cache)
    work = Path(tempfile.mkdtemp(dir=folder))
    top = sources.unpack(file, work / "source")
    failure = f"cannot build {package.name} from its source"
    tools = {tool.name for tool in package.build_with}
    if "setuptools-scm" in tools and "hatchling" not in tools and file.name == TREE:
        git.track_all(top, failure)
    write_uv_settings(spec, folder)
    (work / "tools.txt").write_text("".join(f"{tool.pin}\n" for tool in package.build_with))
    command = ["build", "--wheel", str(top / package.subdirectory), "--no-sources", *flags]
    command += ["--out-dir", str(work / "out"), "--python", str(python)]
    command += ["--build-constraints", str(work / "tools.txt")]
    # The project's own settings may insist on another release of uv.
    command += ["--project", str(folder)]
    variables = {**(variables or {}), **dict.fromkeys(_VERSION_VARIABLES, package.version)}
    run_uv(spec, Indexes.of(spec), command, folder, cache / "uv", failure, variables)
    return next((work / "out").glob("*.whl"))
