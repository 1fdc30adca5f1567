"""Makes a spec's lock, or reuses the one beside it."""

from __future__ import annotations

import re
from pathlib import Path

from launcher import paths
from launcher.build.artifact import FIRST_RAY_WITH_TOKENS, has_tokens
from launcher.build.digests import sha256_of
from launcher.build.lockfile import DEFAULT_EXTRA, VERSION, Lock, read_lock, write_lock
from launcher.build.spec import Spec
from launcher.errors import BuildError
from launcher.progress import log, step


def checked_lock(spec: Spec) -> Lock:
    """The lock beside `spec`, which must be there and match it."""
    hint = f"launcher lock {spec.path}"
    if not spec.lock_path.exists():
        raise BuildError(f"{spec.path} has no lock", hint=hint)
    lock = read_lock(spec.lock_path)
    if changed := _changed(spec, lock):
        raise BuildError(f"{spec.lock_path} is stale: {changed} has changed", hint=hint)
    return lock


def ensure_lock(spec: Spec, cache: Path, *, upgrade: bool = False) -> Lock:
    """Locks `spec` if it changed, keeping every version that still fits unless `upgrade`."""
    old = read_lock(spec.lock_path) if spec.lock_path.exists() and not upgrade else None
    if old and not _changed(spec, old):
        return old
    if spec.path.is_relative_to(paths.PACKAGE):
        raise BuildError(
            f"the lock of {spec.name} is part of launcher's installation",
            hint=f"copy {spec.path} into your project, and lock the copy",
        )
    with step(f"Locking {spec.path}"):
        lock = _solve(spec, old, cache)
    write_lock(spec.lock_path, lock)
    return lock


def warn_if_tokenless(ray: str | None) -> None:
    if ray and not has_tokens(ray):
        log.warning(
            "Ray %s has no token authentication (it came in %s), so `up` will need --no-auth",
            ray,
            FIRST_RAY_WITH_TOKENS,
        )


def _changed(spec: Spec, lock: Lock) -> str:
    """The spec, or a wheel of the user's own that was rebuilt since; empty if neither."""
    if lock.spec != spec.fingerprint:
        return spec.path.name
    for package in filter(lambda package: package.local, lock.pip):
        files = [folder / package.file for folder in spec.pip.local_folders()]
        if not any(file.is_file() and sha256_of(file) == package.sha256 for file in files):
            return package.file
    return ""


def _solve(spec: Spec, old: Lock | None, cache: Path) -> Lock:
    from launcher.build import conda, pip
    from launcher.build.provided import provided_by

    conda_packages = conda.solve(spec, old.conda if old else (), cache)
    python = next((package.version for package in conda_packages if package.name == "python"), "")
    provided = provided_by(spec, conda_packages, cache)
    pip_packages = pip.solve(spec, python, provided, old.pip if old else (), cache)
    # The recipes under images/ hold tools, not Ray.
    if not spec.path.resolve().is_relative_to(paths.shipped("images")):
        _require_ray(spec, {d.name for d in provided}, {p.name for p in pip_packages})
    return Lock(VERSION, spec.fingerprint, conda.PLATFORM, conda_packages, pip_packages)


def _require_ray(spec: Spec, from_conda: set[str], from_pip: set[str]) -> None:
    if "ray" not in from_conda | from_pip:
        raise BuildError(
            f"{spec.path} does not install Ray", hint="add the line `- ray[default]` under `- pip:`"
        )
    if missing := DEFAULT_EXTRA - from_conda - from_pip:
        asked = next((r for r in spec.pip.requirements if re.match(r"ray(?![\w.-])", r)), "ray")
        fixed = asked.replace("[", "[default,", 1) if "[" in asked else f"ray[default]{asked[3:]}"
        raise BuildError(
            f"Ray in {spec.path} lacks its `default` extra, which the dashboard and jobs need",
            detail=f"missing: {', '.join(sorted(missing))}",
            hint="add the line `- ray-default` under `dependencies:`"
            if "ray" in from_conda
            else f"add the line `- {fixed}` under `- pip:`",
        )
