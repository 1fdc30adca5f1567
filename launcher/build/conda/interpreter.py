"""The environment's Python on this machine, which reads source packages while locking."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import rattler
from filelock import FileLock
from rattler import exceptions

from launcher.build.conda import solve as conda
from launcher.build.conda.channels import PLATFORM, Channels
from launcher.build.lock.lockfile import CondaPackage
from launcher.build.spec.environment import Spec
from launcher.build.target import minor_of
from launcher.config.platform import TARGET
from launcher.errors import BuildError


def interpreter(spec: Spec, packages: Sequence[CondaPackage], cache: Path) -> Path:
    """The very build that `packages` has; on another platform, that platform's of its version."""
    by_name = {package.name: package for package in packages}
    python = by_name["python"]
    key = hashlib.sha256(f"{python.sha256} {this_platform()}".encode()).hexdigest()[:16]
    prefix = (cache / "tools").resolve() / f"python-{python.version}-{key}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # It is installed in place, because its files name their folder.
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "whole").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            if this_platform() == PLATFORM:
                conda.install(spec, _with_dependencies(python, by_name), prefix, str(prefix), cache)
            else:
                _install_for_this_platform(spec, minor_of(python.version), prefix, cache)
            (prefix / "whole").touch()
    return prefix / "bin/python"


def this_platform() -> str:
    return str(rattler.Subdir.current())


def _with_dependencies(first: CondaPackage, locked: dict[str, CondaPackage]) -> list[CondaPackage]:
    found = [first]
    for package in found:  # it grows as it is read
        names = [dependency.split()[0] for dependency in package.depends]
        found += {locked[name] for name in names if name in locked} - set(found)
    return found


def _install_for_this_platform(spec: Spec, minor: str, prefix: Path, cache: Path) -> None:
    channels = Channels(spec)

    async def install() -> None:
        records = await rattler.solve(
            list(channels.by_alias.values()),
            [f"python {minor}.*"],
            gateway=rattler.Gateway(cache / "repodata", client=conda.client()),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=cache / "conda", show_progress=False, client=conda.client()
        )

    try:
        conda.complete(install())
    except (exceptions.SolverError, exceptions.GatewayError, exceptions.InstallerError) as error:
        raise BuildError(
            f"cannot install Python {minor} for {this_platform()}, which locking needs",
            detail=channels.explain(error),
            hint=f"add the channel conda-forge, or lock on a {TARGET} machine",
        ) from None
