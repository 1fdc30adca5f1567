"""Keeps conda's free choices, and the glibc floor, from silently making a pip package older.

Conda solves first, so uv would fall back to whatever old release fits conda's setuptools.
Here uv is also asked what it would take if it were free, and conda moves to allow that.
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
_MOST_ROUNDS = 12


def with_usual_python(half: CondaHalf) -> CondaHalf:
    """Conda takes the newest Python, which is the last to get wheels."""
    for minor in PYTHONS if _python_is_open(half.spec) else ():
        if half.target.python_minor == minor:
            break
        if moved := half.limited("python", f"{minor}.*"):
            return moved
    return half


def with_better_python(half: CondaHalf, solver: PipSolver) -> CondaHalf:
    """Another Python, if the spec allows one that gets newer packages or more wheels."""
    if not _python_is_open(half.spec):
        return half
    loose = [each.name for each in half.provided]

    def pins_for(target: Target) -> list[Pin] | None:
        with suppress(BuildError):
            return [pin for pin in solver.pins(half.provided, loose, target) if pin.index]
        return None

    best, best_pins = half, pins_for(half.target)
    for minor in PYTHONS:
        # Only a newer Python can get newer packages. An older one can only have more wheels.
        is_newer = Version(minor) > Version(best.target.python_minor)
        is_lacking = best_pins is None or _source_builds(best_pins, best.target)
        if minor == half.target.python_minor or not (is_newer or is_lacking):
            continue
        rival = replace(half.target, python=f"{minor}.99")
        pins = pins_for(rival)
        is_better = pins and _is_better(half.spec, pins, rival, best_pins, best.target)
        if is_better and (moved := half.limited("python", f"{minor}.*")):
            best, best_pins = moved, pins
    if best is not half:
        log.info("Python %s suits the pip packages best", best.target.python_minor)
    return best


def taking_pips_pins(half: CondaHalf) -> CondaHalf:
    """`conda env create` lets pip replace what conda brought along. Here conda takes pip's pin."""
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
            # If conda cannot, pip's half names both sides.
            half = half.limited(found.conda_name, ",".join(filter(None, bounds))) or half
    return half


def making_room(half: CondaHalf, solver: PipSolver) -> CondaHalf:
    """Moves the conda packages that hold a pip package back, and warns of those that cannot."""
    stuck: dict[str, str] = {}  # each with the version that pip's packages need
    wished = unhindered = _free_choice(half, solver, stuck)
    held = None
    unmoved = half
    for _ in range(_MOST_ROUNDS if wished else 0):
        held = solver.versions(half.provided)
        if not wished or (held and not _older(held, wished)):
            break
        loose = {each.name for each in half.provided} - stuck.keys()
        needed = solver.versions(half.provided, loose, pinned=wished) or {}
        moved, newly_stuck = _move(half, {name: needed[name] for name in needed.keys() & loose})
        if moved is half and not newly_stuck:
            break
        # Moves that serve a choice which cannot be had are dropped.
        half = unmoved if newly_stuck else moved
        stuck |= newly_stuck
        wished = _free_choice(half, solver, stuck)
    if held and unhindered and stuck and (older := _older(held, unhindered)):
        _warn_of_stuck(half, stuck, _described(half.spec, older, held, unhindered))
    return half


def warn_of_the_floor(half: CondaHalf, solver: PipSolver, packages: Sequence[PipPackage]) -> None:
    """Names the source builds, and what a higher glibc floor would change."""
    spec, target = half.spec, half.target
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
            "%s, for want of a wheel for glibc 2.%d\n  try: if the nodes have glibc 2.%d: %s",
            _described(spec, older, locked, newest),
            target.glibc,
            glibc,
            advice.raise_glibc(spec, glibc),
        )


def _python_is_open(spec: Spec) -> bool:
    pinned = re.compile(r"(.*::)?python[ =]+3\.\d")
    return spec.has_pip_half and not any(pinned.match(line.text) for line in spec.conda)


def _is_better(
    spec: Spec, pins: list[Pin], target: Target, others: list[Pin] | None, other_target: Target
) -> bool:
    if others is None:
        return True
    listed = set(map(name_in, spec.pip_lines))
    ours = {pin.name: pin.version for pin in pins if pin.name in listed}
    theirs = {pin.name: pin.version for pin in others if pin.name in listed}
    builds, other_builds = _source_builds(pins, target), _source_builds(others, other_target)
    if _older(ours, theirs) or builds > other_builds:
        return False
    return bool(_older(theirs, ours)) or builds < other_builds


def _source_builds(pins: Iterable[Pin], target: Target) -> int:
    return sum(all(target.rank(file.name) is None for file in pin.files) for pin in pins)


def _free_choice(half: CondaHalf, solver: PipSolver, stuck: Versions) -> Versions | None:
    """The pip packages that uv would take if it could choose all but the `stuck` ones."""
    names = {each.name for each in half.provided}
    found = solver.versions(half.provided, names - stuck.keys()) if names else None
    return found and {name: version for name, version in found.items() if name not in names}


def _move(half: CondaHalf, needed: Versions) -> tuple[CondaHalf, dict[str, str]]:
    """uv names only the newest version that would do, so conda is asked to come close to that."""
    moved, stuck = half, {}
    for each in half.provided:
        version = needed.get(each.name)
        if not version or Version(version) == Version(each.version):
            continue
        limit = f"<={version}"
        if Version(version) > Version(each.version):
            limit += f",>{half.version_of(each.conda_name)}"
        # If conda has come as close as it can before, it would now only go back and forth.
        is_new = not half.limits.get(each.conda_name, "").startswith(f"<={version}")
        if is_new and (closer := moved.limited(each.conda_name, limit)):
            moved = closer
        else:
            stuck[each.name] = version
    return moved, stuck


def _older(ours: Versions, theirs: Versions) -> list[str]:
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
