"""Chooses which of a release's files a compute node gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from launcher.build.lock.lockfile import PipPackage
from launcher.build.pip.indexes import alias_of
from launcher.build.spec import advice
from launcher.build.spec.environment import Spec
from launcher.build.spec.pins import File, Pin
from launcher.build.target import NEWEST_GLIBC, PYTHONS, Target, glibc_of_wheel
from launcher.config.platform import TARGET
from launcher.errors import BuildError
from launcher.util.hashing import sha256_of
from launcher.util.progress import log


def chosen_file(spec: Spec, pin: Pin, target: Target) -> File:
    if file := pin.best_file(target):
        return file
    lock = spec.project_lock
    raise BuildError(
        f"{lock.path if lock else spec.path}: {pin.name} {pin.version} has no file for Python "
        f"{target.python_minor} on {TARGET} with glibc 2.{target.glibc}",
        detail="\n".join(f"it has {file.name}" for file in pin.files[:3]),
        hint=wheel_hint(spec, pin, target)
        or f"lock it for {TARGET}, or exclude it with a marker: "
        f"\"{pin.name}; sys_platform != 'linux'\"",
    )


def package_of(spec: Spec, pin: Pin, file: File) -> PipPackage:
    sha256 = sha256_of(Path(file.location)) if file.is_local else file.sha256
    if file.sha256 not in ("", sha256):
        raise BuildError(f"{file.location} is not the file that was locked", hint="lock it again")
    if not sha256:
        hint = "download it into ./wheels, and list `--find-links wheels`"
        raise BuildError(f"the index gives no SHA-256 for {pin.name} {pin.version}", hint=hint)
    local = file.is_local and Path(file.location).parent.resolve() in spec.pip.local_folders()
    return PipPackage(pin.name, pin.version, file.name, sha256, local)


def from_index(spec: Spec, pin: Pin, target: Target) -> PipPackage:
    """Locks a package that uv has just found in one of the spec's indexes."""
    package = package_of(spec, pin, chosen_file(spec, pin, target))
    return package if package.local else structs.replace(package, index=alias_of(spec, pin.index))


def warn_of_source_builds(
    spec: Spec, packages: Sequence[PipPackage], pins: Sequence[Pin], target: Target
) -> None:
    """Warns of each package that has no wheel. `pins` list its wheels for other nodes."""
    by_name = {pin.name: pin for pin in pins}
    for package in packages:
        if not package.is_sdist:
            continue
        message = f"{package.name} {package.version} has no wheel: it is built from source"
        pin = by_name.get(package.name)
        hint = wheel_hint(spec, pin, target) if pin and pin.version == package.version else ""
        log.warning("%s, so its bytes may vary%s", message, f"\n  try: {hint}" if hint else "")


def wheel_hint(spec: Spec, pin: Pin, target: Target) -> str:
    """Suggests a glibc or a Python for which the package has a wheel, or returns ""."""
    if glibc := glibc_for_a_wheel(pin, target):
        fix = advice.raise_glibc(spec, glibc)
        return f"if the nodes have glibc 2.{glibc}, for which it has one: {fix}"
    for minor in PYTHONS:
        other = replace(target, python=f"{minor}.0")
        if any(other.rank(file.name) is not None for file in pin.files):
            return f"--python {minor}, for which it has a wheel"
    return ""


def glibc_for_a_wheel(pin: Pin, target: Target) -> int | None:
    """Returns the oldest glibc that has a wheel, if that is newer than the target's."""
    newest = replace(target, glibc=NEWEST_GLIBC)
    wheels = [file.name for file in pin.files if newest.rank(file.name) is not None]
    needed = min(map(glibc_of_wheel, wheels), default=0)
    return needed if needed > target.glibc else None
