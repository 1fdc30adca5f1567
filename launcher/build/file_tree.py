"""The tree of some files of this machine, and their contents for a node that lacks them."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from launcher.build.file_listing import Listing
from launcher.errors import ConfigError
from launcher.node.protocol import trees
from launcher.node.protocol.trees import Scanner, Tree
from launcher.util.files import write_file
from launcher.util.hashing import hash_entry


class FileTree:
    """`name` is the hash of `tree`, and so changes with any file."""

    def __init__(self, tree: Tree, folder: str = "") -> None:
        """The paths in `tree` are relative to `folder`, or whole."""
        self.tree = tree
        self.data = trees.encode(tree)
        self.name = trees.hash_of(self.data)
        self.folder = folder

    @classmethod
    def of_listing(cls, listing: Listing, cache: Path, follows_links: bool = False) -> FileTree:
        """With `follows_links`, a link to a file outside the folder stands for that file."""
        folder = listing.folder
        tree = {}
        with _scanner(folder, cache) as scanner:
            for name, facts in listing.facts().items():
                path = f"{folder}/{name}"
                try:
                    entry = scanner.entry_of(path, facts)
                except FileNotFoundError:  # such as an editor's temporary file
                    continue
                if entry.startswith("link "):
                    target = Path(os.path.realpath(path))
                    entry = f"link {portable_link(folder, name, entry[5:])}"
                    if follows_links and target.is_file() and not target.is_relative_to(folder):
                        entry = scanner.entry(str(target), listing.limit)
                if entry == "other":
                    raise ConfigError(f"{path} leads to a file over the limit for a copy")
                if entry:
                    tree[name] = entry
        return cls(tree, str(folder))

    @classmethod
    def of_code(cls, paths: Iterable[str], top: Path, largest: int, cache: Path) -> FileTree:
        """Takes those of some whole paths that are readable files of at most `largest` bytes."""
        tree = {}
        with _scanner(("code", top), cache) as scanner:
            for path in paths:
                with suppress(OSError):
                    entry = scanner.entry(path, largest)
                    if entry.startswith("link "):
                        entry = scanner.entry(os.path.realpath(path), largest)
                    if trees.blob_of(entry):
                        tree[path] = entry
        return cls(tree)

    def with_links(self, links: Mapping[Path, Path]) -> FileTree:
        """Returns the tree with those of these links whose whole paths are in its folder."""
        added: Tree = {}
        for path, target in links.items():
            if Path(self.folder) in path.parents:
                name = path.relative_to(self.folder)
                added |= {str(parent): trees.FOLDER for parent in name.parents[:-1]}
                added[str(name)] = f"link {target}"
        return FileTree(self.tree | added, self.folder) if added else self

    def size(self) -> int:
        return sum(os.lstat(os.path.join(self.folder, name)).st_size for name in self.tree)

    def has_links(self) -> bool:
        return any(entry.startswith("link ") for entry in self.tree.values())

    def has_blob(self, name: str) -> bool:
        return name == self.name or name in self._names_by_blob

    def open_blob(self, name: str) -> IO[bytes]:
        """A file that has gone is empty, and the node then says that it has changed."""
        if name == self.name:
            return io.BytesIO(self.data)
        try:
            return open(os.path.join(self.folder, self._names_by_blob[name]), "rb")
        except (KeyError, OSError):
            return io.BytesIO()

    @cached_property
    def _names_by_blob(self) -> dict[str, str]:
        return {trees.blob_of(entry): name for name, entry in self.tree.items()}


def portable_link(folder: Path, name: str, target: str) -> str:
    """Returns a link's target, which is made relative if it is a whole path within the folder."""
    if Path(target).is_relative_to(folder):
        return os.path.relpath(target, (folder / name).parent)
    return target


@contextmanager
def _scanner(key: object, cache: Path) -> Iterator[Scanner]:
    """Yields a scanner that knows the files which the last one for this key has read."""
    file = hash_entry(("tree", key), cache)
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
    scanner = Scanner(dict(known))
    yield scanner
    if scanner.known != known:
        present = {path: facts for path, facts in scanner.known.items() if os.path.lexists(path)}
        with suppress(OSError):  # the cache is only an optimization
            write_file(file, json.dumps(present).encode())
