"""Provides the programs that write artifacts, from the locks under images/.

They are locked because another version of a compressor would write different bytes.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from filelock import FileLock

from launcher.build.lock.lockfile import CondaPackage, Lock
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.conda_yaml import read_environment
from launcher.build.spec.environment import Spec
from launcher.build.target import IMAGE_GLIBCS, OLDEST_GLIBC
from launcher.errors import BuildError
from launcher.util import paths

_PROGRAMS = {"tools": "mksquashfs and pigz", "zstd": "zstd"}


def recipe(name: str) -> tuple[Spec, Lock]:
    """Returns the spec and the lock of images/NAME."""
    spec = read_environment(paths.shipped("images") / name / "environment.yaml")
    return spec, checked_lock(spec)


def system_recipes(glibc: int) -> list[tuple[Spec, Lock]]:
    """Returns the recipes of an image's system layer. A second one may bring a newer glibc."""
    oldest_fit = min(each for each in IMAGE_GLIBCS if each >= glibc)
    newer = [] if oldest_fit == OLDEST_GLIBC else [f"glibc-2.{oldest_fit}"]
    return [recipe(name) for name in ("system", *newer)]


def system_packages(glibc: int) -> list[CondaPackage]:
    """Returns the packages of the system layer, for an environment that needs this glibc."""
    locks = [lock for _, lock in system_recipes(glibc)]
    return list({package.name: package for lock in locks for package in lock.conda}.values())


def installed(name: str, cache: Path) -> Path:
    """Installs images/NAME into the cache unless it is there, and returns its prefix."""
    from launcher.build.conda import solve as conda

    spec, lock = recipe(name)
    prefix = cache / "tools" / f"{name}-{lock.digest[:16]}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not prefix.exists():
            with tempfile.TemporaryDirectory(dir=prefix.parent) as work:
                try:
                    conda.install(spec, lock.conda, Path(work, name), "/opt/tools", cache)
                except BuildError as error:
                    raise BuildError(
                        f"cannot fetch {_PROGRAMS[name]} from conda-forge, which is needed once",
                        detail=error.detail.rpartition("\n")[2].strip(),
                        hint="channel_alias in ~/.condarc names a mirror; or give --artifact a "
                        "file that was built on another machine",
                    ) from None
                Path(work, name).rename(prefix)
    return prefix
