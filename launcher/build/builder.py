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
from launcher.errors import BuildError, ConfigError, LauncherError
from launcher.util.files import write_json
from launcher.util.hashing import sha256_of
from launcher.util.progress import log, step
from launcher.version import __version__

if TYPE_CHECKING:
    from launcher.build.tree.install import Tree
    from launcher.build.tree.libraries import Libraries

# Increase this with any change that builds different bytes from the same lock.
RECIPE = 2


def can_build() -> bool:
    return TARGET.is_this_machine()


def require_build_host() -> None:
    if not can_build():
        raise BuildError(
            f"builds need {TARGET}, and this is {platform.system()} {platform.machine()}",
            hint="--site or --ssh, to build on a login node; or run `launcher build` on such "
            "a machine, and give its result to `up --artifact`",
        )


def build(spec: Spec, lock: Lock, cache: Path, format: str = "pack") -> Artifact:
    return build_all(spec, lock, [format], cache)[0]


def build_key(spec: Spec, lock: Lock) -> str:
    """Returns the cache key of a build: a hash of everything that affects its bytes."""
    tools = [toolbox.recipe(name)[1].digest for name in ("tools", "zstd")]
    tools += [each.digest for _, each in toolbox.system_recipes(lock.target.glibc)]
    rules = spec.pip.project
    unisolated = [package.name for package in lock.pip if not spec.pip.is_isolated(package.name)]
    build_settings = [unisolated, rules.seeing_environment, rules.build]
    inputs = [RECIPE, __version__, lock.digest, tools, spec.name, spec.variables, build_settings]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def build_all(spec: Spec, lock: Lock, formats: Sequence[str], cache: Path) -> list[Artifact]:
    """Returns the cached artifact of each format. Missing ones are built from one installation."""
    require_formats(spec, formats)
    make = partial(_build, spec, lock, cache)
    return cached(build_key(spec, lock), spec.name, formats, cache, make)


def formats_of(spec: Spec) -> list[str]:
    """Returns the formats that an environment can be built in."""
    return ["oci", "sif"] if spec.selection.base else list(SUFFIXES)


def require_formats(spec: Spec, formats: Sequence[str]) -> None:
    if not set(formats) <= set(formats_of(spec)):
        hint = "--format sif or --format oci; or no --base"
        raise ConfigError("a tarball runs on the node's own system, so it has no base", hint=hint)


def cached(
    key: str,
    name: str,
    formats: Sequence[str],
    cache: Path,
    make: Callable[[dict[str, Path], Path], None],
) -> list[Artifact]:
    """Returns the artifacts that the cache has under `key`, after making the missing ones.

    `make` gets their paths by format, and an empty folder to work in.
    """
    require_build_host()
    folder = cache / "builds" / key
    folder.mkdir(parents=True, exist_ok=True)
    paths = {format: folder / (name + SUFFIXES[format]) for format in formats}

    build_lock = FileLock(folder / "lock")
    try:
        build_lock.acquire(blocking=False)
    except Timeout:
        with step(f"Waiting for another build of {name}"):
            build_lock.acquire()
    try:
        missing = {format: path for format, path in paths.items() if not _is_built(path, cache)}
        if missing:
            with scratch_folder(folder / "work") as work:
                make(missing, work)
        return [open_artifact(path, cache) for path in paths.values()]
    finally:
        build_lock.release()


def _is_built(path: Path, cache: Path) -> bool:
    if not manifest_path(path).exists():
        return False
    with suppress(LauncherError):
        return bool(open_artifact(path, cache))
    log.warning("the cached %s is damaged; building it again", path.name)
    return False


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Provides an empty folder for a build inside `parent`, and removes it afterwards.

    Each host has its own. On BeeGFS, and on Lustre with `localflock`, the build's lock holds on one
    host only, so another login node may be building the same thing.

    An error that was caused by a full disk is replaced by a BuildError that says so.
    """
    # A hash keeps the environment's prefix short, and of the same length on every host.
    work = parent / hashlib.sha256(platform.node().encode()).hexdigest()[:8]
    shutil.rmtree(work, ignore_errors=True)  # a killed build may have left it
    work.mkdir(parents=True)
    try:
        yield work
    except (BuildError, OSError) as error:
        # Each tool reports a full disk in its own words, and some do not report it at all.
        reports_full_disk = re.search("No space left|quota exceeded", str(error))
        if reports_full_disk or not shutil.disk_usage(work).free:
            raise BuildError(
                f"the disk that holds {parent.parents[2]} is full",
                detail=error.detail if isinstance(error, BuildError) else str(error),
                hint="free some room, or set XDG_CACHE_HOME to a larger disk",
            ) from None
        raise
    finally:
        shutil.rmtree(work, ignore_errors=True)
        if sys.exc_info()[0]:
            _remove_late_files(work)
        with suppress(OSError):  # another host's folder is in it
            parent.rmdir()


def _remove_late_files(work: Path) -> None:
    """Removes the files that rattler's threads still write after a failure or an interrupt."""
    for _ in range(20):
        time.sleep(0.3)
        if not work.exists():
            break
        shutil.rmtree(work, ignore_errors=True)


def _build(spec: Spec, lock: Lock, cache: Path, targets: dict[str, Path], work: Path) -> None:
    from launcher.build.tree import install as tree

    if lock.base:
        _build_on_base(spec, lock, targets, work, cache)
    else:
        installed = tree.install_tree(spec, lock, work / "env", cache)
        write_artifacts(installed, _contents(spec, lock), spec, targets, work, cache)


def _build_on_base(
    spec: Spec, lock: Lock, targets: dict[str, Path], work: Path, cache: Path
) -> None:
    from launcher.build.foreign.base import Base
    from launcher.build.formats import oci, rootfs, sif
    from launcher.build.tree import additions, install

    assert lock.base
    name = spec.selection.base
    base = Base.pull(name, lock.base.digest, bool(lock.base.python), cache)
    root = work / "env"
    kept = {}
    if base.runs_own_python:
        log.info("Python %s of %s runs, with its packages", lock.python, name)
        additions.install_additions(spec, lock, root, cache)
        kept = {each: base.facts.version_of(each) for each in base.python.packages}
    else:
        log.warning(
            "%s has conda packages, so its own Python runs, without the packages of %s",
            spec.path.name,
            name,
        )
        install.install_tree(spec, lock, root, cache)
        _check_tree(root)
    contents = _contents(spec, lock, kept)
    image = rootfs.Image(rootfs.joined_to(base), root, contents, spec.variables, base)
    for format, path in targets.items():
        write = sif.write_sif if format == "sif" else oci.write_oci
        publish(work / path.name, write(image, work / path.name, cache), path, cache)


def write_artifacts(
    installed: Tree,
    contents: Contents,
    spec: Spec | None,
    targets: dict[str, Path],
    work: Path,
    cache: Path,
) -> None:
    """Checks an installed tree, and writes it to each of `targets`, which are paths by format."""
    from launcher.build.formats import oci, pack, rootfs, sif
    from launcher.build.tree import gaps

    root = installed.root
    shared_libraries = _check_tree(root)
    gaps.warn_of_libraries(root, shared_libraries.missing(), spec)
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
        publish(work / path.name, writers[format](work / path.name, cache), path, cache)


def publish(file: Path, contents: Contents, target: Path, cache: Path) -> None:
    """Moves a finished file to `target`, and then writes the manifest that marks it as whole."""
    file.replace(target)
    manifest = contents.stamped(sha256_of(target, cache), target.stat().st_size)
    write_json(manifest_path(target), manifest)


def _check_tree(root: Path) -> Libraries:
    """Makes a tree's shared libraries findable, and checks that it can run Ray."""
    from launcher.build.tree import check, libraries
    from launcher.build.tree.install import walk

    libraries.prefer_own_libstdcxx(root)
    with step("Checking that Python and Ray run"):
        shared_libraries = libraries.Libraries(root, walk(root))
        shared_libraries.link_for_wheels()
        check.check_tree(root)
    return shared_libraries


def _contents(spec: Spec, lock: Lock, from_base: dict[str, str] | None = None) -> Contents:
    packages = [Package(package.name, package.version, "conda") for package in lock.conda]
    packages += [Package(package.name, package.version, "pip") for package in lock.pip]
    added = {package.name for package in lock.pip}
    for name, version in sorted((from_base or {}).items()):
        if name not in added:
            packages.append(Package(name, version, "base"))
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
