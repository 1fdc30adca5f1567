"""Asks a project for its name, version and build tools, and builds its wheel."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from launcher.build.lock.lockfile import PipPackage
from launcher.build.pip import git, sources
from launcher.build.pip.indexes import Indexes, run_uv
from launcher.build.spec.direct import Direct
from launcher.build.spec.environment import Spec
from launcher.errors import BuildError, ConfigError
from launcher.files import read_text
from launcher.progress import log

# The copy that is built has no history, so tools that would ask git are told the locked version.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
    "PBR_VERSION",
)


class _Names(msgspec.Struct):
    name: str = ""
    version: str = ""


class _BuildSystem(msgspec.Struct):
    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools>=40.8.0"])


class _Pyproject(msgspec.Struct, rename="kebab"):
    project: _Names = msgspec.field(default_factory=_Names)
    build_system: _BuildSystem = msgspec.field(default_factory=_BuildSystem)


@dataclass(frozen=True)
class Project:
    package: PipPackage
    path: Path  # a wheel, or a folder for uv to read
    build_requires: list[str]


def examine(spec: Spec, alias: str, direct: Direct, work: Path, cache: Path) -> Project:
    work.mkdir()
    file = sources.fetch(spec, direct, work, cache)
    name: str
    try:
        if file.suffix == ".whl":
            path, requires = file, []
            name, version = parse_wheel_filename(file.name)[:2]
        else:
            path = _with_history(spec, direct, file, work) / direct.subdirectory
            sources.require_project(direct, path)
            pyproject = _read_pyproject(path / "pyproject.toml")
            requires = [str(Requirement(each)) for each in pyproject.build_system.requires]
            name, version = _identify(spec, direct, pyproject.project, path, work, cache)
        package = PipPackage(
            *(canonicalize_name(name, validate=True), str(version), file.name, file.parent.name),
            source=alias,
            subdirectory=direct.subdirectory,
        )
    except (ValueError, msgspec.MsgspecError) as error:
        message = f"{direct.where}: {direct.shown} is not a valid package"
        raise ConfigError(message, detail=str(error)) from None
    return Project(package, path, requires)


def wheel_of(spec: Spec, package: PipPackage, prefix: Path, work: Path, cache: Path) -> Path:
    """Builds from a copy, with the Python at `prefix` and the build tools that the lock names."""
    file = sources.locked_file(spec, package, cache)
    if file.suffix == ".whl":
        return file
    work.mkdir()
    top = sources.unpack(file, work / "source")
    failure = f"cannot build {package.name} from its source"
    tools = {tool.name for tool in package.build_with}
    if "setuptools-scm" in tools and "hatchling" not in tools and file.name == sources.TREE:
        git.track_all(top, failure)
    (work / "tools.txt").write_text("".join(f"{tool.pin}\n" for tool in package.build_with))
    command = ["build", "--wheel", str(top / package.subdirectory), "--out-dir", str(work / "out")]
    command += ["--python", str(prefix / "bin/python"), "--build-constraints", "tools.txt"]
    variables = dict.fromkeys(_VERSION_VARIABLES, package.version)
    variables |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}
    # The environment's own compilers and tools, if it has any, come first.
    variables["PATH"] = f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}"
    run_uv(spec, Indexes.of(spec), command, work, cache, failure, variables)
    wheel = next((work / "out").glob("*.whl"))
    if not wheel.name.endswith("-any.whl"):
        log.warning("%s is compiled on this machine, so its bytes may vary", package.name)
    return wheel


def _with_history(spec: Spec, direct: Direct, file: Path, work: Path) -> Path:
    """A copy to run the project's build tools in, where those that ask git get an answer."""
    if direct.kind == "git":
        return work / "checkout"
    top = sources.unpack(file, work / "source")
    if direct.kind == "folder" and (history := direct.path(spec.pip.folder) / ".git").exists():
        (top / ".git").symlink_to(history)
        # Without these, git would call a clean checkout changed.
        for name in (spec.path.name, spec.lock_path.name, "launcher.toml"):
            if (history.parent / name).is_file():
                shutil.copy(history.parent / name, top / name)
    return top


def _read_pyproject(path: Path) -> _Pyproject:
    return msgspec.toml.decode(read_text(path), type=_Pyproject) if path.exists() else _Pyproject()


def _identify(
    spec: Spec, direct: Direct, stated: _Names, folder: Path, work: Path, cache: Path
) -> tuple[str, Version]:
    if stated.name and stated.version:
        return stated.name, Version(stated.version)
    # An sdist is named after both, and making one compiles nothing.
    command = ["build", "--sdist", str(folder), "--out-dir", "sdist", "--python", sys.executable]
    failure = f"{direct.where}: cannot learn the name and version of {direct.shown}"
    try:
        run_uv(spec, Indexes.of(spec), command, work, cache, failure)
    except BuildError as error:
        hint = "list what setup.py imports under [build-system] `requires` in its pyproject.toml; "
        hint += "or build a wheel of it, and list that file"
        raise BuildError(failure, detail=error.detail, hint=hint) from None
    return parse_sdist_filename(next((work / "sdist").glob("[!.]*")).name)
