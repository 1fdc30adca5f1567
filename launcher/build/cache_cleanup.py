"""Removes what no build has used for a while from this machine's cache."""

from __future__ import annotations

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from launcher.build.piece_cache import KEYS
from launcher.util.pieces import FOLDER

# What was removed: its kind, its path and its size in bytes.
Removed = tuple[str, str, int]
_HOUR = 3600


def clear_cache(cache: Path, seconds: int, dry_run: bool) -> list[Removed]:
    """Removes what has gone unused for `seconds`. Nodes read only the site's copy of a build."""
    removed = list(_clear_old_builds(cache, seconds, dry_run))
    gone = {Path(path) for kind, path, _ in removed if kind == "build"}
    removed += _clear_old_layers(cache, seconds, dry_run)
    if not _is_building(cache):
        removed += _clear_old_pieces(cache, seconds, dry_run, gone)
        removed += _clear_old_sources(cache, seconds, dry_run)
    if not dry_run:
        _forget_old_hashes(cache, seconds)
    return removed


def _clear_old_builds(cache: Path, seconds: int, dry_run: bool) -> Iterator[Removed]:
    for folder in cache.glob("builds/*"):
        is_old = time.time() - folder.stat().st_mtime > seconds
        # Taking the lock touches the folder, which the real run would then find to be new.
        lock = nullcontext() if is_old and dry_run else FileLock(folder / "lock", timeout=0)
        if not is_old and not (folder / "work").exists():
            continue
        with suppress(Timeout, OSError), lock:
            for path in [folder] if is_old else folder.glob("work"):
                size = sum(file.lstat().st_size for file in path.rglob("*"))
                if not dry_run:
                    shutil.rmtree(path)
                yield ("build" if is_old else "unfinished", str(path), size)


def _clear_old_layers(cache: Path, seconds: int, dry_run: bool) -> Iterator[Removed]:
    """Removes the parts of pulled images that no build has used for a while."""
    for path in cache.glob("images/*"):
        with suppress(FileNotFoundError):
            used = path.with_suffix(".used")
            is_partial = path.suffix == ".partial"  # another process may be writing it
            age = time.time() - (used if used.exists() else path).stat().st_mtime
            if age <= (max(seconds, _HOUR) if is_partial else seconds) or path == used:
                continue
            size = path.stat().st_size
            if not dry_run:
                path.unlink()
                used.unlink(missing_ok=True)
            yield ("unfinished" if is_partial else "layer", str(path), size)


def _is_building(cache: Path) -> bool:
    for work in cache.glob("builds/*/work"):
        try:
            with FileLock(work.with_name("lock"), timeout=0):
                pass
        except Timeout:
            return True
    return False


def _clear_old_pieces(
    cache: Path, seconds: int, dry_run: bool, gone: set[Path]
) -> Iterator[Removed]:
    """Removes the pieces that neither a recent entry nor a kept build names."""
    lists = [path for path in cache.glob("builds/*/*.json") if path.parent not in gone]
    unused: list[Path] = []
    for key in cache.glob(f"{KEYS}/*"):
        (unused if _is_older(key, seconds) else lists).append(key)
    wanted = set()
    for path in lists:
        with suppress(FileNotFoundError):
            wanted.update(re.findall("[0-9a-f]{64}", path.read_text("ascii", "replace")))
    for path in cache.glob(f"{FOLDER}/*"):
        # A draft may belong to a build on another login node, whose lock does not hold here.
        age = max(seconds, _HOUR) if path.suffix == ".partial" else seconds
        if path.name not in wanted and _is_older(path, age):
            unused.append(path)
    size = 0
    for path in unused:
        with suppress(FileNotFoundError):
            size += path.stat().st_size
            if not dry_run:
                path.unlink()
    if unused:
        yield "pieces", str(cache / FOLDER), size


def _clear_old_sources(cache: Path, seconds: int, dry_run: bool) -> Iterator[Removed]:
    """Each edit of a project that is built in leaves a copy. A build makes one again if it must."""
    for folder in cache.glob("sources/*"):
        if _is_older(folder, max(seconds, _HOUR)):
            size = sum(file.lstat().st_size for file in folder.iterdir())
            if not dry_run:
                shutil.rmtree(folder, ignore_errors=True)
            yield "source", str(folder), size


def _forget_old_hashes(cache: Path, seconds: int) -> None:
    """A file whose hash is forgotten is read once more when it is next used."""
    for path in cache.glob("digests/*"):
        if _is_older(path, seconds):
            path.unlink(missing_ok=True)


def _is_older(path: Path, seconds: int) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime > seconds
    return False
