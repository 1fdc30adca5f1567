"""Describes the files of a folder, so that two machines can tell how their copies differ."""

from __future__ import annotations

import hashlib
import json
import math
import os
import stat
import time
from typing import Dict, Iterable

# For each path: `folder`, `file SHA256`, `program SHA256` or `link TARGET`.
Tree = Dict[str, str]
FOLDER = "folder"
# A snapshot carries its own tree under this name, which the site moves out of the folder.
SENT_TREE = ".launcher-sent"
# Beside a working copy are the tree that it was last sent, and the size and the time of each file
# that an update has written.
SENT_SUFFIX = ".sent"
SYNCED_SUFFIX = ".synced"
# A file that is newer could change again and keep its time.
_SETTLED_SECONDS = 2


def encode(tree: Tree) -> bytes:
    return json.dumps(tree, sort_keys=True, separators=(",", ":")).encode()


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_entry(sha256: str, is_executable: bool = False) -> str:
    return f"{'program' if is_executable else 'file'} {sha256}"


def blob_of(entry: str) -> str:
    """Returns the hash of a file's contents, or "" for any other entry."""
    kind, _, rest = entry.partition(" ")
    return rest if kind in ("file", "program") else ""


def blobs_in(entries: Iterable[str]) -> set[str]:
    return set(filter(None, map(blob_of, entries)))


def changed_names(old: Tree, new: Tree) -> list[str]:
    """Returns the paths that differ. A folder comes before what is in it."""
    return sorted({name for name, _ in old.items() ^ new.items()})


class Scanner:
    """Makes the entries of a tree. `known` spares it from reading an unchanged file again."""

    def __init__(self, known: dict[str, str] | None = None) -> None:
        self.known = known or {}

    def entry(self, path: str, largest: float = math.inf) -> str:
        """Returns "" if nothing is at `path`, and `other` for a device or a file over `largest`."""
        try:
            facts = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        return self.entry_of(path, facts, largest)

    def entry_of(self, path: str, facts: os.stat_result, largest: float = math.inf) -> str:
        """`facts` is the path's `lstat`."""
        if stat.S_ISLNK(facts.st_mode):
            return f"link {os.readlink(path)}"
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > largest:
            return FOLDER if stat.S_ISDIR(facts.st_mode) else "other"
        stamp, _, sha256 = self.known.get(path, "").partition(" ")
        if stamp != stamp_of(facts):
            sha256 = _hash_of_file(path)
            if is_settled(facts, time.time()):
                self.known[path] = f"{stamp_of(facts)} {sha256}"
        return file_entry(sha256, bool(facts.st_mode & stat.S_IXUSR))


def stamp_of(facts: os.stat_result) -> str:
    """Returns a text that changes whenever a file does, once that `is_settled`."""
    return f"{facts.st_ino}:{facts.st_size}:{facts.st_mtime_ns}:{facts.st_ctime_ns}"


def is_settled(facts: os.stat_result, now: float) -> bool:
    return now > facts.st_ctime + _SETTLED_SECONDS


def _hash_of_file(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            digest.update(chunk)
    return digest.hexdigest()
