"""Solves both halves of a spec: conda's first, and then what pip must add."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launcher import paths
from launcher.build.conda import solve as conda
from launcher.build.lock import ray_needs
from launcher.build.lock.lockfile import CondaPackage, Lock, version_for
from launcher.build.lock.provided import Distribution, provided_by
from launcher.build.pip import solve as pip
from launcher.build.spec.environment import Spec
from launcher.errors import BuildError, ConfigError


def solve(spec: Spec, old: Lock | None, cache: Path) -> Lock:
    ray_needs.refuse_ray_1(spec)
    conda_packages, provided = _conda_half(spec, old.conda if old else (), cache)
    python = _python(conda_packages)
    pip_packages = pip.solve(spec, python, provided, old.pip if old else (), cache)
    # The recipes under images/ hold tools, not Ray.
    if not spec.path.resolve().is_relative_to(paths.shipped("images")):
        ray_needs.require_ray(spec, {d.name for d in provided}, {p.name for p in pip_packages})
    version = version_for(pip_packages)
    return Lock(version, spec.fingerprint, conda.PLATFORM, conda_packages, pip_packages)


def _conda_half(
    spec: Spec, keep: tuple[CondaPackage, ...], cache: Path
) -> tuple[tuple[CondaPackage, ...], list[Distribution]]:
    """`conda env create` lets pip replace what conda brought along. Here conda takes pip's pin."""
    packages = conda.solve(spec, keep, cache)
    provided = provided_by(spec, packages, cache)
    limits: set[str] = set()
    while more := set(_broken_pins(spec, _python(packages), provided)) - limits:
        limits |= more
        try:
            packages = conda.solve(spec, packages, cache, sorted(limits))
        except (BuildError, ConfigError):
            break  # pip's half then names both sides
        provided = provided_by(spec, packages, cache)
    return packages, provided


def _broken_pins(spec: Spec, python: str, provided: list[Distribution]) -> Iterator[str]:
    by_name = {distribution.name: distribution for distribution in provided}
    for wanted in map(Requirement, [*spec.pip.requirements, *spec.pip.constraints]):
        found = by_name.get(canonicalize_name(wanted.name))
        if (
            found
            and pip.applies(str(wanted.marker or ""), python)
            and not wanted.specifier.contains(found.version, prereleases=True)
        ):
            yield f"{found.conda_name} {str(wanted.specifier).replace('===', '==')}"


def _python(packages: tuple[CondaPackage, ...]) -> str:
    return next((package.version for package in packages if package.name == "python"), "")
