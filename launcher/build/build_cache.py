"""The cache of finished builds. It keeps each one's manifest, and its file or else its pieces."""

from __future__ import annotations

import glob
import hashlib
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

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
from launcher.build.joining import Joiner
from launcher.build.piece_cache import PieceCache
from launcher.errors import BuildError, LauncherError
from launcher.util.files import (
    clear_partials,
    partial_beside,
    partial_path,
    read_versioned,
    waiting_for_lock,
    write_json,
)
from launcher.util.hashing import remember, sha256_of
from launcher.util.progress import log, step


class Target:
    """Where a new artifact goes. Use it in a `with` block, which ends its background work.

    `path` is its path in the cache, and the manifest beside that marks the build as finished.
    `file` is where the whole file is wanted, or None if its pieces are enough.
    """

    def __init__(self, path: Path, file: Path | None, cache: Path) -> None:
        self.path = path
        self._file = file
        self._cache = cache
        self._joiner = Joiner(PieceCache(cache))
        self._partial: Path | None = None  # the file, if it was begun before its pieces were known

    def __enter__(self) -> Target:
        return self

    def __exit__(self, *_: object) -> None:
        self._joiner.stop_guessing()
        if self._partial:
            self._partial.unlink(missing_ok=True)

    def begin_as_last_time(self) -> None:
        """Begins to join the pieces of the newest build that has the same name and format."""
        earlier = self.path.parents[1].glob(f"*/{glob.escape(manifest_path(self.path).name)}")
        with suppress(ValueError, OSError, LauncherError):  # there is none that can be read
            newest = max(earlier, key=os.path.getmtime)
            pieces = read_versioned(newest, Manifest, MANIFEST_VERSION).pieces
            if self._file and pieces:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._partial = partial_beside(self._file)
            self._joiner.guess(pieces, self._partial)

    def keep_file(self, written: Path, contents: Contents) -> None:
        """Moves a finished file that has no pieces into the cache."""
        written.replace(self.path)
        manifest = contents.stamped(sha256_of(self.path, self._cache), self.path.stat().st_size)
        write_json(manifest_path(self.path), manifest)

    def assemble(self, assembly: Assembly, work: Path, last_check: Callable[[], None]) -> None:
        """Joins and hashes the pieces. If `last_check` then raises an error, nothing is kept."""
        size = sum(piece.size for piece in assembly.pieces)
        # A check needs the whole file, even if nothing else does.
        file = self._file or (work / self.path.name if assembly.check else None)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            clear_partials(file)
        with partial_path(file, self._partial) if file else nullcontext() as partial:
            with step(f"Assembling {self.path.name}", size) as advance:
                sha256 = self._joiner.join(assembly.pieces, partial, advance)
            last_check()
            if partial and assembly.check:
                assembly.check(partial)
            if partial and self._file:
                manifest_path(self._file).unlink(missing_ok=True)
                # ext4 would write the new file to disk before it let that replace another.
                self._file.unlink(missing_ok=True)
                partial.rename(self._file)
                remember(self._file, sha256, self._cache)
        manifest = assembly.contents.stamped(sha256, size, assembly.pieces)
        write_json(manifest_path(self.path), manifest)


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
    with waiting_for_lock(folder / "lock", f"another build of {name}"):
        found = {format: _open_cached(path, cache) for format, path in paths.items()}
        missing = {format: path for format, path in paths.items() if not found[format]}
        if missing:
            with scratch_folder(folder / "work") as work, ExitStack() as stack:
                targets = {
                    format: stack.enter_context(Target(path, output and output / path.name, cache))
                    for format, path in missing.items()
                }
                make(targets, work)
        built = [found[format] or _just_built(path, cache) for format, path in paths.items()]
        if not output:
            return built
        return [artifact.copy_to(output / artifact.path.name, cache) for artifact in built]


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
        cache = parent.parents[2]
        file = Path(getattr(error, "filename", None) or cache)  # it may be the output instead
        if file.is_relative_to(cache) and (reports_full_disk or not shutil.disk_usage(work).free):
            raise BuildError(
                f"the disk that holds {cache} is full",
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
