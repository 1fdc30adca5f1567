"""Keeps conda's choices, and the minimum glibc, from silently holding a pip package back.

Conda solves first, so uv would fall back to any old release that fits, say, conda's setuptools. To
prevent that, uv is also asked what it would choose without conda's versions, and conda is solved
again to allow that choice.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from launcher.build.lock.conda_half import CondaHalf
from launcher.build.lock.lockfile import PipPackage
from launcher.build.pip.solve import PipSolver
from launcher.build.pip.wheel_choice import glibc_for_a_wheel, warn_of_source_builds
from launcher.build.spec import advice
from launcher.build.spec.environment import Line, Spec
from launcher.build.spec.pins import Pin
from launcher.build.spec.pyproject import name_in
from launcher.build.spec.python_version import conda_bound
from launcher.build.target import NEWEST_GLIBC, PYTHONS, Target
from launcher.errors import BuildError
from launcher.util.progress import log

Versions = Mapping[str, str]
_MAX_ROUNDS = 12


def with_preferred_python(half: CondaHalf) -> CondaHalf:
    """Moves to the first of PYTHONS that the spec allows.

    Conda alone would choose the newest Python, which is the last to get wheels.
    """
    if not _may_choose_python(half.spec):
        return half
    for minor in PYTHONS:
        if half.target.python_minor == minor:
            break
        if moved := half.limited("python", f"{minor}.*"):
            return moved
    return half


def with_better_python(half: CondaHalf, solver: PipSolver) -> CondaHalf:
    """Moves to another Python if the spec allows one that gets newer packages or more wheels."""
    if not _may_choose_python(half.spec):
        return half
    loose = [each.name for each in half.provided]

    def pins_for(target: Target) -> list[Pin] | None:
        with suppress(BuildError):
            return [pin for pin in solver.pins(half.provided, loose, target) if pin.index]
        return None

    best = half
    best_pins = pins_for(half.target)
    for minor in PYTHONS:
        # Only a newer Python can get newer packages. An older one can only have more wheels.
        is_newer = Version(minor) > Version(best.target.python_minor)
        is_lacking = best_pins is None or _count_source_builds(best_pins, best.target)
        if minor == half.target.python_minor or not (is_newer or is_lacking):
            continue
        candidate = replace(half.target, python=f"{minor}.99")
        pins = pins_for(candidate)
        is_better = pins and _is_better(half.spec, pins, candidate, best_pins, best.target)
        if is_better and (moved := half.limited("python", f"{minor}.*")):
            best = moved
            best_pins = pins
    if best is not half:
        log.info("Python %s suits the pip packages best", best.target.python_minor)
    return best


def with_pip_pins(half: CondaHalf) -> CondaHalf:
    """Makes conda's packages satisfy the versions that the spec's pip lines ask for.

    `conda env create` would let pip replace such a package. Here, pip never replaces one.
    """
    section = half.spec.pip
    for line in [*half.spec.pip_lines, *(Line(text, "") for text in section.constraints)]:
        wanted = Requirement(line.text)
        found = next((each for each in half.provided if each.name == name_in(line)), None)
        if (
            found
            and half.target.applies(wanted.marker)
            and not wanted.specifier.contains(found.version, prereleases=True)
        ):
            bounds = [
                half.limits.get(found.conda_name),
                *sorted(map(conda_bound, wanted.specifier)),
            ]
            # If conda cannot do so, the pip solve fails later and names both packages.
            half = half.limited(found.conda_name, ",".join(filter(None, bounds))) or half
    return half


def without_holdbacks(half: CondaHalf, solver: PipSolver) -> CondaHalf:
    """Changes the conda packages that hold a pip package back, and warns if one cannot change."""
    # The packages that conda cannot change, each with the version that pip's packages need.
    stuck: dict[str, str] = {}
    wanted = ideal = _free_choice(half, solver, stuck)
    current = None
    original = half
    for _ in range(_MAX_ROUNDS if wanted else 0):
        current = solver.versions(half.provided)
        if not wanted or (current and not _older(current, wanted)):
            break
        loose = {each.name for each in half.provided} - stuck.keys()
        needed = solver.versions(half.provided, loose, pinned=wanted) or {}
        moved, newly_stuck = _move(half, {name: needed[name] for name in needed.keys() & loose})
        if moved is half and not newly_stuck:
            break
        # If the wanted versions are out of reach, undo the changes that were made for them.
        half = original if newly_stuck else moved
        stuck |= newly_stuck
        wanted = _free_choice(half, solver, stuck)
    if current and ideal and stuck and (older := _older(current, ideal)):
        _warn_of_stuck(half, stuck, _described(half.spec, older, current, ideal))
    return half


def warn_of_old_glibc(half: CondaHalf, solver: PipSolver, packages: Sequence[PipPackage]) -> None:
    """Warns of source builds, and of packages that a higher minimum glibc would make newer."""
    spec = half.spec
    target = half.target
    raised = replace(target, glibc=NEWEST_GLIBC)
    locked = {package.name: package.version for package in packages}
    newest = solver.versions(half.provided, target=raised) or {}
    older = _older(locked, newest)
    pins = []
    if older or any(package.is_sdist for package in packages):
        with suppress(BuildError):
            pins = solver.pins(half.provided, target=raised)
    warn_of_source_builds(spec, packages, pins, target)
    floors = [glibc_for_a_wheel(pin, target) for pin in pins if locked.get(pin.name) != pin.version]
    if older and (glibc := max(filter(None, floors), default=0)):
        log.warning(
            "%s, because the newer one has no wheel for glibc 2.%d\n"
            "  try: if the nodes have glibc 2.%d: %s",
            _described(spec, older, locked, newest),
            target.glibc,
            glibc,
            advice.raise_glibc(spec, glibc),
        )


def _may_choose_python(spec: Spec) -> bool:
    pinned = re.compile(r"(.*::)?python[ =]+3\.\d")
    return spec.has_pip_half and not any(pinned.match(line.text) for line in spec.conda)


def _is_better(
    spec: Spec, pins: list[Pin], target: Target, others: list[Pin] | None, other_target: Target
) -> bool:
    """Returns whether `pins` has newer packages or fewer source builds, and is worse in neither."""
    if others is None:
        return True
    listed = set(map(name_in, spec.pip_lines))
    ours = {pin.name: pin.version for pin in pins if pin.name in listed}
    theirs = {pin.name: pin.version for pin in others if pin.name in listed}
    builds = _count_source_builds(pins, target)
    other_builds = _count_source_builds(others, other_target)
    if _older(ours, theirs) or builds > other_builds:
        return False
    return bool(_older(theirs, ours)) or builds < other_builds


def _count_source_builds(pins: Iterable[Pin], target: Target) -> int:
    return sum(not pin.has_wheel_for(target) for pin in pins)


def _free_choice(half: CondaHalf, solver: PipSolver, stuck: Versions) -> Versions | None:
    """Returns the pip versions that uv would choose if only conda's `stuck` ones were fixed."""
    names = {each.name for each in half.provided}
    found = solver.versions(half.provided, names - stuck.keys()) if names else None
    return found and {name: version for name, version in found.items() if name not in names}


def _move(half: CondaHalf, needed: Versions) -> tuple[CondaHalf, dict[str, str]]:
    """Moves conda's packages towards the `needed` versions. Also returns those that are stuck.

    uv names only the newest version that would do, so conda is asked to come close to that.
    """
    moved = half
    stuck = {}
    for each in half.provided:
        version = needed.get(each.name)
        if not version or Version(version) == Version(each.version):
            continue
        limit = f"<={version}"
        if Version(version) > Version(each.version):
            limit += f",>{half.version_of(each.conda_name)}"
        # Setting the same limit a second time would only make the solves oscillate.
        is_new = not half.limits.get(each.conda_name, "").startswith(f"<={version}")
        if is_new and (closer := moved.limited(each.conda_name, limit)):
            moved = closer
        else:
            stuck[each.name] = version
    return moved, stuck


def _older(ours: Versions, theirs: Versions) -> list[str]:
    """Returns the names of the packages that are older in `ours` than in `theirs`."""
    both = [name for name in ours if ours[name] and theirs.get(name)]
    return [name for name in both if Version(ours[name]) < Version(theirs[name])]


def _described(spec: Spec, names: list[str], ours: Versions, theirs: Versions) -> str:
    listed = set(map(name_in, spec.pip_lines))
    shown = [name for name in names if name in listed] or names
    return ", ".join(f"{name} is {ours[name]} and not {theirs[name]}" for name in shown[:3])


def _warn_of_stuck(half: CondaHalf, stuck: Versions, effect: str) -> None:
    causes = [
        f"conda's {each.conda_name} stays at {each.version}, and pip wants {stuck[each.name]}"
        for each in half.provided
        if each.name in stuck
    ]
    hint = "loosen its pin, or take it and what needs it from pip instead"
    log.warning("%s, because %s\n  try: %s", effect, "; ".join(causes), hint)
