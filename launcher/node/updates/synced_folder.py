"""Changes a folder from one tree to another, and never touches what others have written there."""

from __future__ import annotations

import glob
import io
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ..protocol.trees import FOLDER, Scanner, Tree, blob_of, blobs_in, changed_names
from .blob_store import BlobStore

_BYTECODE = "__pycache__"


class SyncedFolder:
    """`prepare` does all that can fail for lack of room, so that `commit` only has to rename."""

    def __init__(self, folder: Path, tree: Tree, blobs: BlobStore) -> None:
        """`tree` is what has been sent to the folder so far."""
        self.folder = folder
        self.tree = tree
        self._blobs = blobs
        self._drafts = Path(f"{folder}.drafts")
        self._next = tree
        self._changes: dict[str, str] = {}  # the paths to change, each with its draft or ""

    def needed_blobs(self, new: Tree) -> set[str]:
        return blobs_in(new.get(name, "") for name in changed_names(self.tree, new))

    def conflicts(self, new: Tree) -> list[str]:
        """Returns the paths that `new` changes, and that have been changed here too."""
        changed = dict.fromkeys(changed_names(self.tree, new))
        found = set()
        for name in changed:
            obstacle = self._obstacle_above(name)
            if obstacle and obstacle not in changed:
                found.add(obstacle)
            elif not obstacle and not self._may_replace(name, new.get(name, "")):
                found.add(name)
        return sorted(found)

    def prepare(self, new: Tree) -> dict[str, list[int]]:
        """Returns the size and the time of each file that `commit` will write."""
        self.abandon()
        self._next = new
        stamps = {}
        for number, name in enumerate(changed_names(self.tree, new)):
            entry = new.get(name, "")
            if self._entry_at(name) == entry:
                continue
            draft = self._changes[name] = f"{self._drafts}/{number}" if blob_of(entry) else ""
            if draft:
                self._drafts.mkdir(parents=True, exist_ok=True)
                write_file(self._blobs, entry, draft)
                modified = self._time_for(name)
                os.utime(draft, (time.time(), modified))
                stamps[name] = [os.path.getsize(draft), modified]
        return stamps

    def commit(self) -> None:
        for name in reversed(self._changes):
            self._make_way(name)
        for name, draft in self._changes.items():
            entry = self._next.get(name)
            path = self.folder / name
            if entry:
                (path if entry == FOLDER else path.parent).mkdir(parents=True, exist_ok=True)
            if draft:
                os.replace(draft, path)
            elif entry and entry != FOLDER:
                path.symlink_to(entry.partition(" ")[2])
        self.tree = self._next
        self.abandon()

    def abandon(self) -> None:
        self._next = self.tree
        self._changes = {}
        shutil.rmtree(self._drafts, ignore_errors=True)

    def _entry_at(self, name: str) -> str:
        return "" if self._obstacle_above(name) else Scanner().entry(f"{self.folder}/{name}")

    def _obstacle_above(self, name: str) -> str:
        """Returns a file, a link or a mount where a folder should be. It may lead anywhere."""
        for parent in reversed(list(Path(name).parents)[:-1]):
            path = f"{self.folder}/{parent}"
            if os.path.islink(path) or os.path.isfile(path) or os.path.ismount(path):
                return str(parent)
        return ""

    def _may_replace(self, name: str, entry: str) -> bool:
        present = self._entry_at(name)
        if present == FOLDER and entry not in ("", FOLDER):
            inside = (path.relative_to(self.folder) for path in (self.folder / name).rglob("*"))
            return all(str(path) in self.tree or _BYTECODE in path.parts for path in inside)
        return present in ("", entry, self.tree.get(name))

    def _time_for(self, name: str) -> int:
        """Returns a time that no later write would give the file, and that is after its last."""
        modified = int(time.time()) - 1
        with suppress(OSError):  # IPython reloads a module only if its time has risen
            modified = max(modified, int(os.path.getmtime(self.folder / name)) + 1)
        return modified

    def _make_way(self, name: str) -> None:
        path = self.folder / name
        if self._obstacle_above(name):
            return
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path / _BYTECODE, ignore_errors=True)
            with suppress(OSError):  # a command has left files in it
                path.rmdir()
        elif not self._changes[name]:  # otherwise the draft replaces it in one step
            path.unlink(missing_ok=True)
        if path.suffix == ".py":
            for compiled in path.parent.glob(f"{_BYTECODE}/{glob.escape(path.stem)}.*.pyc"):
                compiled.unlink(missing_ok=True)


def write_file(blobs: BlobStore, entry: str, path: str) -> None:
    """Writes a new file, with the mode that the umask leaves."""
    mode = 0o777 if entry.startswith("program") else 0o666
    blob = os.open(f"{blobs.folder}/{blob_of(entry)}", os.O_RDONLY)
    try:
        with io.FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "w") as file:
            while os.sendfile(file.fileno(), blob, None, 1 << 30):
                pass
    finally:
        os.close(blob)


def write_tree(blobs: BlobStore, tree: Tree, folder: Path) -> None:
    """Makes a new folder with the files of `tree`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, entry in sorted(tree.items()):
        path = f"{folder}/{name}"
        if entry == FOLDER:
            os.makedirs(path, exist_ok=True)
        elif blob_of(entry):
            write_file(blobs, entry, path)
        elif not os.path.islink(path):
            os.symlink(entry.partition(" ")[2], path)
