"""The locked programs under images/ that write artifacts: another version gives other bytes."""

from __future__ import annotations

import tempfile
from pathlib import Path

from filelock import FileLock

from launcher import paths
from launcher.build.lock.lockfile import Lock
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.environment import Spec, read_spec


def recipe(name: str) -> tuple[Spec, Lock]:
    spec = read_spec(paths.shipped("images") / name / "environment.yaml")
    return spec, checked_lock(spec)


def installed(name: str, cache: Path) -> Path:
    """The prefix that holds the programs of images/NAME."""
    from launcher.build.conda import solve as conda

    spec, lock = recipe(name)
    prefix = cache / "tools" / f"{name}-{lock.digest[:16]}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not prefix.exists():
            with tempfile.TemporaryDirectory(dir=prefix.parent) as work:
                conda.install(spec, lock.conda, Path(work, name), "/opt/tools", cache)
                Path(work, name).rename(prefix)
    return prefix
