"""Builds an environment's artifacts, or finds them in the cache."""

from __future__ import annotations

import hashlib
import json
import platform
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from launcher.build import toolbox
from launcher.build.artifact import SUFFIXES, Artifact, Contents, Package, manifest_path
from launcher.build.formats.inspect import open_artifact
from launcher.build.lock.lockfile import Lock
from launcher.build.spec.environment import Spec
from launcher.config.platform import TARGET
from launcher.errors import BuildError, LauncherError
from launcher.util.files import write_json
from launcher.util.hashing import sha256_of
from launcher.util.progress import log, step
from launcher.version import __version__

if TYPE_CHECKING:
    from launcher.build.tree.install import Tree

# Raise this with any change that gives other bytes from the same lock.
RECIPE = 2


def can_build() -> bool:
    return TARGET.is_this_machine()


def require_build_host() -> None:
    if not can_build():
        raise BuildError(
            f"builds need {TARGET}, and this is {platform.system()} {platform.machine()}",
            hint="--site or --ssh, to have a login node build; or run `launcher build` on such "
            "a machine, and give its result to `up --artifact`",
        )


def build(spec: Spec, lock: Lock, cache: Path, format: str = "pack") -> Artifact:
    return build_all(spec, lock, [format], cache)[0]


def build_key(spec: Spec, lock: Lock) -> str:
    """Names all that decides an artifact's bytes."""
    tools = [toolbox.recipe(name)[1].digest for name in ("tools", "zstd")]
    tools += [each.digest for _, each in toolbox.system_recipes(lock.target.glibc)]
    rules = spec.pip.project
    unisolated = [package.name for package in lock.pip if not spec.pip.is_isolated(package.name)]
    building = [unisolated, rules.seeing_environment, rules.build]
    inputs = [RECIPE, __version__, lock.digest, tools, spec.name, spec.variables, building]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def build_all(spec: Spec, lock: Lock, formats: Sequence[str], cache: Path) -> list[Artifact]:
    """The artifacts for `lock`, in the cache. Those that are missing come from one tree."""
    require_build_host()
    folder = cache / "builds" / build_key(spec, lock)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {format: folder / (spec.name + SUFFIXES[format]) for format in formats}

    turn = FileLock(folder / "lock")
    try:
        turn.acquire(blocking=False)
    except Timeout:
        with step(f"Waiting for another build of {spec.name}"):
            turn.acquire()
    try:
        if missing := {format: p for format, p in paths.items() if not _is_built(p, cache)}:
            with workplace(folder / "work") as work:
                _build(spec, lock, missing, work, cache)
        return [open_artifact(path, cache) for path in paths.values()]
    finally:
        turn.release()


def _is_built(path: Path, cache: Path) -> bool:
    if not manifest_path(path).exists():
        return False
    with suppress(LauncherError):
        return bool(open_artifact(path, cache))
    log.warning("the cached %s is damaged; building it again", path.name)
    return False


@contextmanager
def workplace(work: Path) -> Iterator[Path]:
    shutil.rmtree(work, ignore_errors=True)  # from a build that was killed
    work.mkdir()
    try:
        yield work
    except (BuildError, OSError) as error:
        # Each tool words this its own way, and some do not say it at all.
        if (
            re.search("No space left|quota exceeded", str(error))
            or not shutil.disk_usage(work).free
        ):
            raise BuildError(
                f"the disk that holds {work.parents[2]} is full",
                detail=error.detail if isinstance(error, BuildError) else str(error),
                hint="free some room, or set XDG_CACHE_HOME to a larger disk",
            ) from None
        raise
    finally:
        shutil.rmtree(work, ignore_errors=True)
        # When rattler fails or is interrupted, its threads still finish the files that they began.
        for _ in range(20 if sys.exc_info()[0] else 0):
            time.sleep(0.3)
            if not work.exists():
                break
            shutil.rmtree(work, ignore_errors=True)


def _build(spec: Spec, lock: Lock, targets: dict[str, Path], work: Path, cache: Path) -> None:
    from launcher.build.tree import install as tree

    installed = tree.install_tree(spec, lock, work / "env", cache)
    write_artifacts(installed, _contents(spec, lock), spec, targets, work, cache)


def write_artifacts(
    installed: Tree,
    contents: Contents,
    spec: Spec | None,
    targets: dict[str, Path],
    work: Path,
    cache: Path,
) -> None:
    from launcher.build.formats import oci, pack, rootfs, sif
    from launcher.build.tree import check, gaps, libraries
    from launcher.build.tree.install import walk

    root = installed.root
    libraries.prefer_own_libstdcxx(root)
    with step("Checking that Python and Ray run"):
        shared = libraries.Libraries(root, walk(root))
        shared.link_for_wheels()
        check.check_tree(root)
        gaps.warn_of_libraries(root, shared.missing(), spec)
        gaps.warn_of_compiler(root, [package.name for package in contents.packages], spec)
    system = {}
    if targets.keys() - {"pack"}:
        system = rootfs.install_system(work / "system", contents.glibc, cache)
    image = rootfs.Image(system, root, contents, spec.variables if spec else {})
    writers: dict[str, Callable[[Path, Path], Contents]] = {
        "pack": partial(pack.write_pack, installed, contents),
        "sif": partial(sif.write_sif, image),
        "oci": partial(oci.write_oci, image),
    }
    for format, path in targets.items():
        written = writers[format](work / path.name, cache)
        (work / path.name).replace(path)
        write_json(
            manifest_path(path), written.stamped(sha256_of(path, cache), path.stat().st_size)
        )


def _contents(spec: Spec, lock: Lock) -> Contents:
    packages = [Package(package.name, package.version, "conda") for package in lock.conda]
    packages += [Package(package.name, package.version, "pip") for package in lock.pip]
    return Contents(
        name=spec.name,
        format="pack",
        python=lock.python or "",
        ray=lock.ray or "",
        cuda=lock.cuda,
        lock=lock.digest,
        packages=tuple(packages),
        glibc=lock.glibc,
    )
