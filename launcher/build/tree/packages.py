"""Groups a tree's files by the package that installed them. A group is the unit of every cache."""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.build.lock.lockfile import Lock
from launcher.build.package_records import package_records
from launcher.util.hashing import sha256_of

_BYTECODE = re.compile(r"__pycache__/([^/]+)\.cpython-\d+t?\.pyc$")


@dataclass(frozen=True)
class PackageFiles:
    """The files, links and empty folders of one package.

    Attributes:
        name: Such as `conda: python` or `pip: ray`. It is empty for what no package installed.
        files: The size of each, by its path in the tree, in an order that depends only on names.
        identity: A hash that differs whenever the names, the modes or the contents do.
    """

    name: str
    files: dict[str, int]
    identity: str

    @property
    def size(self) -> int:
        return sum(self.files.values())


def walk(root: Path, leaves_only: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    """Yields each path below `root` with its status, in an order that depends only on names.

    `leaves_only` leaves out the folders that are not empty.
    """

    def below(folder: str) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(f"{root}/{folder}") as listing:
            entries = sorted(listing, key=lambda entry: os.fsencode(entry.name))
        if folder and not (leaves_only and entries):
            yield folder[:-1], os.lstat(f"{root}/{folder}")
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from below(f"{folder}{entry.name}/")
            else:
                yield folder + entry.name, entry.stat(follow_symlinks=False)

    return below("")


class Ownership:
    """Which package each file of an installed tree belongs to.

    Reading gigabytes to learn that they are unchanged would take most of a small rebuild. So a file
    that came from one locked package is known by that package's hash, and only the others are read.
    """

    def __init__(self, root: Path, lock: Lock | None = None) -> None:
        self._root = root
        self._locked = _locked_hashes(lock) if lock else {}
        self._owners: dict[str, str] = {}
        self._must_read: set[str] = set()
        self._hashes: dict[str, str] = {}
        for record in package_records(root):
            owner = f"{record.manager}: {record.name}"
            names = [file.path for file in record.files]
            self._must_read.add(record.path)
            self._must_read.update(name for name in names if name in self._owners)
            self._owners.update(dict.fromkeys([*names, record.path], owner))

    def vouch_for(self, hashes: Mapping[str, str]) -> None:
        """Takes a hash for each of some new files, so that they need not be read."""
        self._hashes.update(hashes)

    def packages(self) -> list[PackageFiles]:
        """Returns the tree as it is now. The largest package comes first, and the unowned last.

        Files may be added between two calls, but none may change.
        """
        found: dict[str, dict[str, os.stat_result]] = defaultdict(dict)
        for name, status in walk(self._root, leaves_only=True):
            # Bytecode belongs to the package that owns its source file.
            source = _BYTECODE.sub(r"\1.py", name) if name.endswith(".pyc") else name
            found[self._owners.get(source, "")][name] = status
        packages = [self._package(owner, files) for owner, files in found.items()]
        return sorted(packages, key=lambda each: (not each.name, -each.size, each.name))

    def _package(self, owner: str, files: Mapping[str, os.stat_result]) -> PackageFiles:
        locked = self._locked.get(owner, "")
        described: list[object] = [locked]
        sizes = {}
        for name, status in files.items():
            contents = ""
            sizes[name] = 0
            if stat.S_ISLNK(status.st_mode):
                contents = os.readlink(self._root / name)
            elif stat.S_ISREG(status.st_mode):
                sizes[name] = status.st_size
                is_known = name in self._owners and not name.endswith(".pyc")
                if not (locked and is_known) or name in self._must_read:
                    contents = self._hashes.get(name) or sha256_of(self._root / name)
                    self._hashes[name] = contents
            mode = stat.S_IFMT(status.st_mode) | (status.st_mode & stat.S_IXUSR)
            described.append((name, mode, sizes[name], contents))
        identity = hashlib.sha256(json.dumps(described).encode()).hexdigest()
        return PackageFiles(owner, sizes, identity)


def _locked_hashes(lock: Lock) -> dict[str, str]:
    """Returns the hashes of the packages that were installed as they were downloaded."""
    hashes = {f"conda: {package.name}": package.sha256 for package in lock.conda}
    wheels = (package for package in lock.pip if package.is_wheel)
    return hashes | {f"pip: {package.name}": package.sha256 for package in wheels}
