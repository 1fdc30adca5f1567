"""Checks that a project's own lock is up to date with the project, without writing to either."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import rattler
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from rattler import exceptions

from launcher.build.lock.provided import Distribution
from launcher.build.pip.indexes import Indexes
from launcher.build.pip.resolver import Resolver
from launcher.build.pip.unlocked_project import project_flags
from launcher.build.spec import pixi
from launcher.build.spec.pins import ProjectLock
from launcher.build.spec.pixi_manifest import PixiManifest
from launcher.build.spec.pyproject import name_in
from launcher.build.target import Target
from launcher.errors import BuildError, ConfigError
from launcher.util.progress import said_if_slow
from launcher.util.subprocess import plain_url


def require_fresh(lock: ProjectLock, resolver: Resolver, provided: Sequence[Distribution]) -> None:
    spec = resolver.spec
    if lock.tool == "uv":
        _ask_uv(lock, resolver)
    elif lock.tool == "pixi":
        manifest = pixi.manifest_of(spec.path, spec.selection)
        for difference in _differences(manifest, resolver.target, provided):
            raise BuildError(f"{lock.path} is stale", detail=difference, hint=lock.command)


def _ask_uv(lock: ProjectLock, resolver: Resolver) -> None:
    spec = resolver.spec
    assert spec.uv_project
    command = ["lock", "--check"]
    if spec.kind == "script":
        command.append(f"--script={spec.path}")
    # Replaced settings have absolute paths, for which uv may resolve a fresh lock again.
    project = spec.uv_project
    project = project if project.requires_a_uv else replace(project, config=None)
    command += project_flags(project, spec.path.parent, resolver.work)
    indexes = Indexes(Indexes.of(spec).main)
    if not indexes.main and lock.mirrors:
        # uv calls a lock stale if it names an index that is not in use. A mirror still goes first.
        indexes = Indexes(lock.mirrors[0], (*filter(None, [Indexes.mirror()]), *lock.mirrors[1:]))
    try:
        with said_if_slow(f"Checking that {lock.path.name} is up to date"):
            resolver.run(command, "", indexes)
    except BuildError as error:
        lines = [line for line in error.detail.splitlines() if not re.match("Using|Resolved", line)]
        is_stale = re.search("needs to be updated|No solution found", error.detail)
        causes = [line.strip().removeprefix("cause: ") for line in lines if "cause: " in line]
        raise BuildError(
            f"{lock.path} is stale" if is_stale else f"uv cannot check {lock.path}",
            detail="\n".join(causes if is_stale else lines),
            hint=lock.command,
        ) from None


def _differences(
    manifest: PixiManifest, target: Target, provided: Sequence[Distribution]
) -> Iterator[str]:
    """Yields each way in which pixi.lock differs from its manifest.

    `pixi lock --check` is not used, because pixi may not be installed, and it would rewrite the
    lock.
    """
    packages = pixi.locked_environment(manifest)[1]
    conda = {p.name: p for p in packages if isinstance(p, rattler.CondaLockedPackage)}
    pypi: dict[str, rattler.PypiLockedPackage] = {
        canonicalize_name(p.name): p for p in packages if isinstance(p, rattler.PypiLockedPackage)
    }
    for line in manifest.conda:
        package = conda.get(line.text.split()[0].lower())
        try:
            if not package or not package.satisfies(line.text):
                yield f"{line.where}: it does not have {line.text}"
        except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
            message = f"{line.where}: {line.text!r} is not a conda package"
            raise ConfigError(message, detail=str(error), hint="correct it there") from None

    versions: dict[str, str] = {name: str(package.version) for name, package in conda.items()}
    versions |= {each.name: each.version for each in provided}
    versions |= {name: package.version for name, package in pypi.items()}
    overridden = {
        canonicalize_name(n) for o in manifest.pypi_options for n in o.dependency_overrides
    }
    for line in manifest.pypi:
        wanted = Requirement(line.text)
        name = name_in(line)
        if name in overridden or not target.applies(wanted.marker):
            continue
        is_static = versions.get(name, "")[:1].isdigit()
        fits = not is_static or wanted.specifier.contains(versions[name], prereleases=True)
        lacking = _for_extras(pypi.get(name), wanted, target) - versions.keys() - overridden
        if name not in versions or not fits or lacking:
            yield f"{line.where}: it does not have {line.text}"
    for name, place in manifest.pypi_places.items():
        if name in pypi and not _is_from(pypi[name].location, place):
            yield f"{manifest.file.where('pypi-dependencies', name)}: it has {name} from elsewhere"
    if manifest.lists_everything:
        for name in _unneeded(manifest, conda, pypi):
            yield f"it has {name}, which {manifest.file.path.name} no longer needs"


def _for_extras(
    package: rattler.PypiLockedPackage | None, wanted: Requirement, target: Target
) -> set[str]:
    """Returns the names of the packages that only the `wanted` extras need."""
    return {
        canonicalize_name(need.name)
        for need in map(Requirement, package.requires_dist if package else ())
        if not target.applies(need.marker)
        and any(target.applies(need.marker, extra) for extra in wanted.extras)
    }


def _is_from(location: str, place: dict[str, str]) -> bool:
    if "path" in place:
        return "://" not in location or location.startswith("file:")
    url = plain_url(place.get("git") or place["url"]).removeprefix("git+").removesuffix(".git")
    named = [place[key].rpartition("/")[2] for key in ("branch", "tag", "rev") if key in place]
    return url in plain_url(location) and all(name in location for name in named)


def _unneeded(
    manifest: PixiManifest,
    conda: dict[str, rattler.CondaLockedPackage],
    pypi: dict[str, rattler.PypiLockedPackage],
) -> list[str]:
    """Returns the locked packages that nothing depends on.

    It ignores versions and follows every extra, so that a fresh lock is never called stale.
    """
    waiting = ["python", *(line.text for line in [*manifest.conda, *manifest.pypi])]
    needed: set[str] = set()
    conda_names: dict[str, str] = {canonicalize_name(name): name for name in conda}
    while waiting:
        name = canonicalize_name(re.split(r"[^\w.-]", waiting.pop())[0])
        if name not in needed:
            needed.add(name)
            record = conda[conda_names[name]].package_record if name in conda_names else None
            waiting += record.depends if record else ()
            waiting += pypi[name].requires_dist if name in pypi else ()
    return sorted({conda_names.get(name, name) for name in {*conda_names, *pypi} - needed})
