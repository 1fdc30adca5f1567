"""Builds an environment's artifacts, or finds them in the cache."""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from launcher.build import toolbox
from launcher.build.artifact import Artifact, Manifest, manifest_path, open_artifact
from launcher.build.digests import sha256_of
from launcher.build.lockfile import Lock
from launcher.build.spec import Spec
from launcher.errors import BuildError, LauncherError
from launcher.files import write_json
from launcher.progress import log, step

# Raise this with any change that gives other bytes from the same lock.
RECIPE = 1


def require_build_host() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise BuildError(
            f"builds need Linux x86-64, and this is {platform.system()} {platform.machine()}",
            hint="run `launcher build` on such a machine, and give its result to `up --artifact`",
        )


def build(spec: Spec, lock: Lock, cache: Path) -> Artifact:
    """The tarball for `lock`, in the cache."""
    require_build_host()
    inputs = [RECIPE, lock.digest, toolbox.recipe("zstd")[1].digest, spec.name, spec.variables]
    key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    folder = cache / "builds" / key[:32]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{spec.name}.tar.zst"

    turn = FileLock(folder / "lock")
    try:
        turn.acquire(blocking=False)
    except Timeout:
        with step(f"Waiting for another build of {spec.name}"):
            turn.acquire()
    try:
        if manifest_path(path).exists():
            with suppress(LauncherError):
                return open_artifact(path, cache)
            log.warning("the cached build of %s is damaged; building it again", spec.name)
        return _build(spec, lock, path, cache)
    finally:
        turn.release()


def _build(spec: Spec, lock: Lock, path: Path, cache: Path) -> Artifact:
    from launcher.build.check import check_tree
    from launcher.build.pack import write_pack
    from launcher.build.tree import install_tree

    work = path.parent / "work"
    shutil.rmtree(work, ignore_errors=True)  # from a build that was killed
    work.mkdir()
    try:
        tree = install_tree(spec, lock, work / "env", cache)
        with step("Checking that Python and Ray run"):
            check_tree(tree.root)
        unpacked_size = write_pack(tree, work / path.name, cache)
        (work / path.name).replace(path)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    manifest = Manifest(
        name=spec.name,
        format="pack",
        compression="zstd",
        sha256=sha256_of(path, cache),
        size=path.stat().st_size,
        unpacked_size=unpacked_size,
        python=lock.python or "",
        ray=lock.ray or "",
        cuda=lock.cuda,
        lock=lock.digest,
    )
    write_json(manifest_path(path), manifest)
    return Artifact(path, manifest)
