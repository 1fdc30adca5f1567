"""Reads files in the syntax of .gitignore, for where git itself cannot be asked."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from launcher.util.files import read_text


class IgnoreFile:
    """The patterns of `file`, which apply to the paths under `base`. It is read when needed."""

    def __init__(self, file: Path, base: Path) -> None:
        self._file = file
        self._base = base
        self._prefix = os.path.join(os.fsencode(base), b"")

    @cached_property
    def _patterns(self) -> list[_Pattern]:
        lines = read_text(self._file, errors="surrogateescape").split("\n")
        return [_Pattern(line) for line in lines if line.strip("!/ ") and line[0] != "#"]

    def verdict(self, path: str | Path, is_folder: bool) -> bool | None:
        """Returns whether the last line that matches `path` ignores it, or None if none does."""
        relative = os.fsencode(path).removeprefix(self._prefix)
        for pattern in reversed(self._patterns):
            if pattern.matches(relative, is_folder):
                return not pattern.is_negated
        return None

    def brings_back_from(self, folder: Path) -> bool:
        """Returns whether a `!` line names a path inside `folder`."""
        prefix = f"{folder.relative_to(self._base)}/"
        return any(each.is_negated and each.glob.startswith(prefix) for each in self._patterns)


def ignore_files_in(folder: Path, name: str | Path) -> list[IgnoreFile]:
    """Returns the folder's file of that name, if it exists. `name` may be a whole path."""
    return [IgnoreFile(folder / name, folder)] if os.path.isfile(folder / name) else []


def verdict_of(files: Sequence[IgnoreFile], path: str | Path, is_folder: bool) -> bool | None:
    """Returns the verdict of the last file that has one, which is the deepest."""
    for file in reversed(files):
        verdict = file.verdict(path, is_folder)
        if verdict is not None:
            return verdict
    return None


class _Pattern:
    def __init__(self, line: str) -> None:
        line = re.sub(r"(?<!\\) +$", "", line)
        self.is_negated = line.startswith("!")
        self._is_for_folders = line.endswith("/")
        line = line.removeprefix("!").removesuffix("/")
        self.glob = line.removeprefix("/") if "/" in line else f"**/{line}"
        self._matches = _matcher_of(line, self.glob)

    def matches(self, path: bytes, is_folder: bool) -> bool:
        return (is_folder or not self._is_for_folders) and bool(self._matches(path))


def _matcher_of(line: str, whole_glob: str) -> Callable[[bytes], object]:
    """git compares bytes. Most lines match a name alone, and need no library's slow import."""
    if not re.search(r"[/\[\\]", line):
        name = re.compile(fnmatch.translate(os.fsencode(line).decode("latin-1")))
        return lambda path: name.match(path.rpartition(b"/")[2].decode("latin-1"))
    from wcmatch import glob

    # git's `folder/**` does not match the folder itself.
    exact = os.fsencode(re.sub(r"/\*\*$", "/**/*", whole_glob))
    return glob.compile(exact, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX).match
