"""Reads and writes the small files through which nodes and clients tell each other things."""

from __future__ import annotations

import errno
import json
import os
import shutil
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol

RESERVE = 4096  # bytes that `up` sets aside, so that an outcome can be written on a full disk


class Files(Protocol):
    """A cluster's files, wherever they are. Each method raises OSError if it cannot be done."""

    def read_files(self, *files: Path) -> list[bytes | None]:
        """Reads small files, in the order given. A missing one is None."""

    def create_file(self, file: Path, data: bytes) -> bool:
        """Writes a file unless it exists. Returns False if another writer came first."""

    def create_folder(self, folder: Path, files: Mapping[str, bytes]) -> bool:
        """Makes a folder with these files in one step. Returns False if it exists."""


class LocalFiles(Files):
    """The files under `top`, which other hosts may be creating too."""

    def __init__(self, top: Path | None = None) -> None:
        self._top = top

    def read_files(self, *files: Path) -> list[bytes | None]:
        is_listed = lister(self._top)

        def contents(file: Path) -> bytes | None:
            try:
                return file.read_bytes() if is_listed(file) else None
            except (FileNotFoundError, NotADirectoryError):
                return None

        return [contents(file) for file in files]

    def create_file(self, file: Path, data: bytes) -> bool:
        """scripts/lib/outcome.sh does the same for the shell."""
        try:
            draft = _write_draft(file, data)
        except OSError:  # the disk is full, so overwrite the reserved file
            draft = file.with_name("reserve").replace(_draft_of(file))
            with draft.open("r+b") as reserved:
                remark = f"{file.parent} is on a disk that is full\n"
                reserved.write(data[: RESERVE // 2] + os.fsencode(remark))
        try:
            os.link(draft, file)
        except FileExistsError:
            return False
        except OSError:  # this file system has no hard links
            if file.exists():
                return False
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        return True

    def create_folder(self, folder: Path, files: Mapping[str, bytes]) -> bool:
        draft = folder.with_name(f".draft-{os.urandom(4).hex()}")
        draft.mkdir(0o700, parents=True)
        try:
            for name, data in files.items():
                (draft / name).write_bytes(data)
            draft.rename(folder)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True


def lister(top: Path | None) -> Callable[[Path], bool]:
    """Returns a test of whether each name of a path below `top` is in its folder's listing.

    NFS remembers for up to a minute that a name was missing, but checks a listing with the server.
    """
    listing = lru_cache(maxsize=None)(os.listdir)

    def is_listed(path: Path) -> bool:
        if top not in path.parents:
            return True
        return is_listed(path.parent) and path.name in listing(path.parent)

    return is_listed


def has_appeared(path: Path) -> bool:
    """Returns whether a file that another host creates is there yet."""
    try:
        return lister(path.parent)(path)
    except FileNotFoundError:
        return False


def publish(path: Path, value: object) -> None:
    """Writes `value` as JSON, atomically."""
    publish_text(path, json.dumps(value, indent=2))


def publish_text(path: Path, text: str) -> None:
    publish_bytes(path, text.encode(errors="replace"))


def publish_bytes(path: Path, data: bytes) -> None:
    _write_draft(path, data).replace(path)


def publish_link(path: Path, target: Path) -> None:
    """Makes or replaces a symbolic link, atomically, with the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".link.{os.urandom(4).hex()}")
    draft.symlink_to(target)
    draft.replace(path)


def load(path: Path) -> Any:
    """Reads a JSON file. Returns None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def tail(path: Path, lines: int = 15) -> str:
    """Returns the last lines of a log that are not blank, or "" if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 16384))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line[:400] for line in text.splitlines() if line.strip()][-lines:])


def as_word(data: bytes | None) -> str:
    """Returns the one line that a file holds, or "" if it is missing."""
    return (data or b"").decode(errors="replace").strip()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}")


def _write_draft(path: Path, data: bytes) -> Path:
    draft = _draft_of(path)
    try:
        draft.write_bytes(data)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return draft
