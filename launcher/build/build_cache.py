"""The cache of finished builds. It keeps each one's manifest, and its file or else its pieces."""

from __future__ import annotations

import hashlib
import platform
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from launcher.build.artifact import (
    MANIFEST_VERSION,
    SUFFIXES,
    Artifact,
    Assembly,
    Contents,
    Manifest,
    manifest_path,
)
from launcher.build.formats.inspect import open_artifact
from launcher.build.piece_cache import PieceCache
from launcher.errors import BuildError, LauncherError
from launcher.util.files import atomic_path, clear_partials, read_versioned, write_json
from launcher.util.hashing import remember, sha256_of
from launcher.util.pieces import concatenate, spans_in_store
from launcher.util.progress import log, step


@dataclass(frozen=True)
class Target:
    """Where a new artifact goes.

    Attributes:
        path: Its path in the cache. The manifest beside that marks the build as finished.
        file: Where the whole file is wanted, or None if its pieces are enough.
    """

    path: Path
    file: Path | None

    def keep_file(self, written: Path, contents: Contents, cache: Path) -> None:
        """Moves a finished file that has no pieces into the cache."""
        written.replace(self.path)
        manifest = contents.stamped(sha256_of(self.path, cache), self.path.stat().st_size)
        write_json(manifest_path(self.path), manifest)

    def assemble(self, assembly: Assembly, cache: Path, last_check: Callable[[], None]) -> None:
        """Joins and hashes the pieces. If `last_check` then raises an error, nothing is kept."""
        spans = spans_in_store(assembly.pieces, PieceCache(cache).folder)
        size = sum(span.size for span in spans)
        file = self.file or (self.path if assembly.check else None)

        def join(partial: Path | None) -> str:
            with step(f"Assembling {self.path.name}", size) as advance:
                sha256 = concatenate(spans, partial, advance)
            last_check()
            if partial and assembly.check:
                assembly.check(partial)
            return sha256

        if file:
            clear_partials(file)
            with atomic_path(file) as partial:
                sha256 = join(partial)
                manifest_path(file).unlink(missing_ok=True)
            remember(file, sha256, cache)
        else:
            sha256 = join(None)
        if file and not self.file:
            file.unlink()
        write_json(
            manifest_path(self.path), assembly.contents.stamped(sha256, size, assembly.pieces)
        )


def path_of(key: str, name: str, format: str, cache: Path) -> Path:
    return cache / "builds" / key / (name + SUFFIXES[format])


def cached(
    key: str,
    name: str,
    formats: Sequence[str],
    cache: Path,
    make: Callable[[dict[str, Target], Path], None],
    output: Path | None = None,
) -> list[Artifact]:
    """Returns the artifacts that the cache has under `key`, after making the missing ones.

    `make` gets their targets by format, and an empty folder to work in. With `output`, each result
    is a whole file in that folder. Without it, a result may be in pieces.
    """
    folder = cache / "builds" / key
    folder.mkdir(parents=True, exist_ok=True)
    paths = {format: path_of(key, name, format, cache) for format in formats}
    with _locked(folder, name):
        found = {format: _open_cached(path, cache) for format, path in paths.items()}
        missing = {
            format: Target(path, output and output / path.name)
            for format, path in paths.items()
            if not found[format]
        }
        if missing:
            with scratch_folder(folder / "work") as work:
                make(missing, work)
        built = [found[format] or _just_built(path, cache) for format, path in paths.items()]
        if not output:
            return built
        return [artifact.copy_to(output / artifact.path.name, cache) for artifact in built]


@contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    build_lock = FileLock(folder / "lock")
    try:
        build_lock.acquire(blocking=False)
    except Timeout:
        with step(f"Waiting for another build of {name}"):
            build_lock.acquire()
    try:
        yield
    finally:
        build_lock.release()


def _open_cached(path: Path, cache: Path) -> Artifact | None:
    """Returns a finished build, or None if there is none or it is damaged."""
    if not manifest_path(path).exists():
        path.unlink(missing_ok=True)  # a killed build may have left it
        return None
    with suppress(LauncherError):
        if path.exists():
            return open_artifact(path, cache)
        artifact = _just_built(path, cache)
        if artifact.manifest.pieces and PieceCache(cache).has(artifact.manifest.pieces):
            return artifact
    log.warning("the cached %s is damaged; building it again", path.name)
    manifest_path(path).unlink()
    path.unlink(missing_ok=True)
    return None


def _just_built(path: Path, cache: Path) -> Artifact:
    manifest = read_versioned(manifest_path(path), Manifest, MANIFEST_VERSION)
    return Artifact(path, manifest, None if path.exists() else PieceCache(cache).folder)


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
