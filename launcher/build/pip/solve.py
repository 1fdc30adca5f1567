"""Solves and installs the pip half of an environment, through uv."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launcher.build.conda.solve import GLIBC_MINOR
from launcher.build.lock.lockfile import PipPackage
from launcher.build.lock.provided import Distribution
from launcher.build.pip import projects
from launcher.build.pip.indexes import (
    FROM_SETTINGS,
    Indexes,
    alias_of,
    check_logins,
    mirror_is_set,
    run_uv,
)
from launcher.build.pip.wheel_choice import one_file, tag_ranks
from launcher.build.spec.environment import Spec
from launcher.build.spec.placeholders import discreet
from launcher.errors import BuildError, ConfigError

_TARGET = ["--python-platform", f"x86_64-manylinux_2_{GLIBC_MINOR}", "--quiet"]


def solve(
    spec: Spec,
    python: str,
    provided: Sequence[Distribution],
    keep: Sequence[PipPackage],
    cache: Path,
) -> tuple[PipPackage, ...]:
    """What pip must add to the conda packages. It may replace none of them."""
    if not spec.pip.requirements and not spec.pip.direct:
        return ()
    check_logins(spec)
    with tempfile.TemporaryDirectory(prefix="launcher-lock-") as name:
        work = Path(name)
        resolver, own, placed = _Resolver(spec, python, work, cache), {}, []
        taken = {d.name: f"the conda package {d.conda_name}" for d in provided}
        for alias, lines in spec.pip.sources().items():
            if not (lines := [line for line in lines if applies(line.marker, python)]):
                continue
            project = projects.examine(spec, alias, lines[0], work / alias, cache)
            package = project.package
            if package.name in taken:
                message = f"{lines[0].where}: {package.name} also comes from {taken[package.name]}"
                raise ConfigError(message, hint="list it once, or drop the package that needs it")
            taken[package.name] = lines[0].where
            old_tools = [
                tool for old in keep if old.name == package.name for tool in old.build_with
            ]
            tools = resolver.resolve(project.build_requires, keep=old_tools)
            own[package.name] = structs.replace(package, build_with=tuple(tools))
            extras = ",".join(extra for line in lines for extra in line.extras)
            placed.append(f"{package.name}[{extras}] @ {project.path.as_uri()}")
        stubs = [f"{d.name} @ {d.write_stub(work).as_uri()}" for d in provided]
        wanted, limits = [*spec.pip.requirements, *placed], [*spec.pip.constraints, *stubs]
        try:
            found = resolver.resolve(wanted, limits, keep, known=set(taken))
        except BuildError as error:
            if not placed or "conflicting URLs" not in error.detail:
                raise _explained(error, spec, provided) from None
            # One project names another by its URL, and the spec says which commit that is to be.
            found = resolver.resolve(wanted, limits, keep, known=set(taken), overrides=placed)
        return tuple(sorted([*found, *own.values()], key=lambda package: package.name))


def install(
    spec: Spec, packages: Sequence[PipPackage], folder: Path, cache: Path, foreign: str = ""
) -> None:
    """`foreign` is the version of the folder's Python, if this machine may be unable to run it."""
    command = ["pip", "install", "-r", "locked.txt", "--python", str(folder / "bin/python")]
    if foreign:
        library = folder / f"lib/python{foreign.rpartition('.')[0]}/site-packages"
        command[-1:] = [sys.executable, "--python-version", foreign, "--target", str(library)]
    command += ["--no-deps", "--no-installer-metadata", *_TARGET]
    command += ["--link-mode", "hardlink", "--no-compile-bytecode"]
    failure = f"cannot install the pip packages in {spec.path}"
    with tempfile.TemporaryDirectory(prefix="launcher-install-") as name:
        work = Path(name)
        for indexes, group in _by_index(spec, [p for p in packages if not p.source]).items():
            _write_lines(work / "locked.txt", [package.pin for package in group])
            try:
                run_uv(spec, indexes, [*command, "--require-hashes"], work, cache, failure)
            except BuildError as error:
                raise BuildError(failure, detail=error.detail, hint=_origin(spec, group)) from None
        own = [package for package in packages if package.source]
        if wheels := [projects.wheel_of(spec, p, folder, work / p.name, cache) for p in own]:
            _write_lines(work / "locked.txt", [wheel.as_uri() for wheel in wheels])
            run_uv(spec, Indexes(links_only=True), command, work, cache, failure)


def _by_index(spec: Spec, packages: Sequence[PipPackage]) -> dict[Indexes, list[PipPackage]]:
    if packages and not any(package.index for package in packages):
        # A lock of version 1 does not say, and there a mirror stands in for --index-url.
        everywhere = Indexes.of(spec, with_settings=False)
        return {replace(everywhere, main="") if mirror_is_set() else everywhere: list(packages)}
    groups: dict[Indexes, list[PipPackage]] = {}
    folders = Indexes(links=tuple(f.as_uri() for f in spec.pip.local_folders()), links_only=True)
    bound = {alias: Indexes.bound(spec, alias) for alias in {p.index for p in packages}}
    for package in packages:
        indexes = folders if package.local else bound[package.index]
        if not package.file.endswith(".whl") and (package.index or package.local):
            indexes = Indexes.of(spec)  # for its build tools; its hash still names the one file
        groups.setdefault(indexes, []).append(package)
    return groups


def _origin(spec: Spec, group: list[PipPackage]) -> str:
    if group[0].index == FROM_SETTINGS:
        return "set pip's extra-index-url as on the machine that locked it, or list it in the file"
    if option := spec.pip.indexes().get(group[0].index):
        return f"check the index at {spec.pip.where(option)}, and its password"
    return ""


@dataclass(frozen=True)
class _Resolver:
    spec: Spec
    python: str
    work: Path
    cache: Path

    def resolve(
        self,
        wanted: Sequence[str],
        limits: Sequence[str] = (),
        keep: Sequence[PipPackage] = (),
        known: set[str] | None = None,
        overrides: Sequence[str] = (),
    ) -> list[PipPackage]:
        """The packages that indexes must supply, which leaves out those that are `known`."""
        if not wanted:
            return []
        spec, work = self.spec, self.work
        binary = [f"--only-binary {names}" for names in spec.pip.values("--only-binary")]
        _write_lines(work / "wanted.in", [*binary, *wanted])
        _write_lines(work / "limits.in", limits)
        # uv prefers the versions that it finds in its output file.
        _write_lines(work / "pins.txt", [f"{p.name}=={p.version}" for p in keep if not p.source])
        (work / "pylock.toml").unlink(missing_ok=True)
        command = ["pip", "compile", "wanted.in", "--constraints", "limits.in", *_TARGET]
        command += ["--python", sys.executable, "--python-version", self.python]
        command += ["--prerelease", "allow"] if "--pre" in spec.pip.options else []
        if overrides:
            _write_lines(work / "overrides.in", overrides)
            command += ["--overrides", "overrides.in"]
        indexes, failure = Indexes.of(spec), f"cannot resolve the pip packages in {spec.path}"

        def compile_to(*output: str) -> None:
            run_uv(spec, indexes, [*command, *output], work, self.cache, failure)

        compile_to("-o", "pins.txt", "--no-annotate", "--emit-index-annotation")
        pins = (work / "pins.txt").read_text(encoding="utf-8")
        for name in set(re.findall(r"^([\w.-]+) @ ", pins, re.M)) - (known or set()):
            raise BuildError(
                f"a project in {spec.path} needs {name} from a URL, which a lock cannot name",
                hint=f"add the line `- {name} @ URL` under `- pip:`; a git URL ends in @COMMIT",
            )
        origins = dict(re.findall(r"^([\w.-]+)==.*\n +# from (.+)", pins, re.M))
        _write_lines(work / "exact.txt", re.findall(r"^[\w.-]+==.*", pins, re.M))
        compile_to("-c", "exact.txt", "-o", "pylock.toml")
        resolved = msgspec.toml.decode((work / "pylock.toml").read_bytes()).get("packages", [])
        ranks, folders = tag_ranks(self.python), spec.pip.local_folders()
        chosen = [one_file(p, ranks, work, folders) for p in resolved if p["name"] in origins]
        return [
            p if p.local else structs.replace(p, index=alias_of(spec, origins[p.name]))
            for p in chosen
        ]


def applies(marker: str, python: str) -> bool:
    """Whether a requirement with this marker is meant for a compute node."""
    node = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    node |= {"python_full_version": python, "python_version": python.rpartition(".")[0]}
    return not marker or Marker(marker).evaluate(node)


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _explained(error: BuildError, spec: Spec, provided: Sequence[Distribution]) -> BuildError:
    """uv knows the conda packages only as stubs, and nothing of the user's lines."""
    section, said = spec.pip, error.detail
    words = set(re.findall(r"[a-z0-9][a-z0-9-]*(?=[<>=!~\[`])", said))
    words |= set(re.findall(r"(?:you require|versions of|Because) ([a-z0-9][a-z0-9-]*)", said))
    asked = dict.fromkeys([*section.requirements, *section.constraints])
    lines = [text for text in asked if canonicalize_name(Requirement(text).name) in words]
    indexes = [
        option
        for option in section.indexes().values()
        if discreet(section.url(option), section.options).removeprefix("file://").rstrip("/")
        in said
    ]
    clashing = [d for d in provided if d.name in words]
    facts = [f"{section.where(text)}: {discreet(text, ())}" for text in [*lines, *indexes]]
    facts += [f"conda provides {d.name} {d.version} (package {d.conda_name})" for d in clashing]
    hint = "check the names on those lines, and loosen their pins" if lines else error.hint
    if indexes:
        hint = "check that index, and its password if it needs one; or remove the line"
    elif clashing:
        hint = "pin the conda package to a version that pip accepts, or list it in one section only"
    elif "Failed to fetch" in said:
        hint = "check the network; index-url in pip.conf, or PIP_INDEX_URL, names a mirror"
    return BuildError(error.message, detail="\n".join([*facts, said]), hint=hint)
