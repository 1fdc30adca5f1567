"""Lists the files of a user's folder that are to be copied, following git's ignore rules."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from launcher.build.artifact import SUFFIXES, manifest_path
from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.files import read_text
from launcher.util.units import counted, show_size

OWN_IGNORE_FILE = ".launcherignore"
MOST_FILES = 50_000
_ALWAYS_IGNORED = {".git", "__pycache__", ".DS_Store"}
# These mark an installed environment or a tool's cache. Neither works on another machine.
_MARKER_FILES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# In pathspec, a pattern that matches a folder also matches everything below it, unlike in git.
# With this appended to both the pattern and the path, only the whole path can match.
_END = "\0"
# For each ignore file: its folder, its patterns for files, and its patterns for folders.
Rules = list[tuple[Path, GitIgnoreSpec, GitIgnoreSpec]]


@dataclass(frozen=True)
class Listing:
    """The files under `folder`, without those in `left_out`. They may take `limit` bytes."""

    folder: Path
    limit: int
    left_out: Sequence[Path] = ()

    def names(self) -> list[Path]:
        """Returns the paths of the files and subfolders, relative to the folder.

        Raises ConfigError as soon as they exceed the limit on size or on the number of files.
        """
        if paths.home().resolve().is_relative_to(self.folder):
            raise ConfigError(
                f"{self.folder} would be copied to the site, and your whole home is in it",
                hint="run this in the project's folder, or give --workdir",
            )
        names = []
        total = 0
        sizes: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for path, size in self._walk(self.folder, _rules_above(self.folder)):
            name = path.relative_to(self.folder)
            names.append(name)
            total += size
            sizes[name.parts[0]] += size
            counts[name.parts[0]] += 1
            if total > self.limit:
                largest = [f"{show_size(n)}  {top}" for top, n in sizes.most_common(3)]
                raise self._too_large(show_size(self.limit), largest)
            if len(names) > MOST_FILES:
                fullest = [f"{counted(n, 'file')}  {top}" for top, n in counts.most_common(3)]
                raise self._too_large(f"{MOST_FILES:,} files", fullest)
        return names

    def _walk(self, folder: Path, rules: Rules) -> Iterator[tuple[Path, int]]:
        rules = rules + _rules_in(folder)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = Path(entry.path)
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name in _ALWAYS_IGNORED or path in self.left_out:
                continue
            if _is_ignored(path, is_folder, rules):
                continue
            if not is_folder:
                if (entry.is_symlink() or entry.is_file()) and not _is_artifact(path):
                    yield path, entry.stat(follow_symlinks=False).st_size
            elif not any((path / mark).exists() for mark in _MARKER_FILES):
                yield path, 0
                yield from self._walk(path, rules)

    def _too_large(self, limit: str, largest: list[str]) -> ConfigError:
        return ConfigError(
            f"{self.folder} is over the limit of {limit} for a copy of the working folder",
            detail="\n".join(["the largest so far:", *largest]),
            hint=f"list what the job does not need in .gitignore or {OWN_IGNORE_FILE}; "
            "or keep the folder at the site, with --workdir site:PATH",
        )


def _is_artifact(path: Path) -> bool:
    """Returns whether `launcher build` made this file. Artifacts are staged separately."""
    return path.name.endswith(tuple(SUFFIXES.values())) and manifest_path(path).exists()


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    """Applies the rules as git does: the last matching line of the deepest ignore file wins."""
    for base, for_files, for_folders in reversed(rules):
        spec = for_folders if is_folder else for_files
        if (verdict := spec.check_file(f"{path.relative_to(base)}{_END}").include) is not None:
            return verdict
    return False


def _rules_above(folder: Path) -> Rules:
    """Returns the ignore rules that `folder` inherits from the git repository around it."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)
    if not top:
        return []
    above = [each for each in reversed(folder.parents) if each.is_relative_to(top)]
    rules = _rules_in(top, ".git/info/exclude")
    rules += [rule for each in above for rule in _rules_in(each)]
    # The user asked for this folder, so it is copied even if the repository ignores it.
    named = [each for each in (*above, folder) if each != top]
    if any(_is_ignored(each, True, _rules_for(rules, each)) for each in named):
        return []
    return rules


def _rules_for(rules: Rules, path: Path) -> Rules:
    return [rule for rule in rules if rule[0] in path.parents]


def _rules_in(folder: Path, *names: str) -> Rules:
    rules = []
    for file in (folder / name for name in names or (".gitignore", OWN_IGNORE_FILE)):
        if file.is_file():
            text = read_text(file, errors="surrogateescape")
            lines = [re.sub(r"(?<!\\) +$", "", line) for line in text.split("\n")]
            for_files = [line for line in lines if not line.endswith("/")]
            rules.append((folder, _compile_patterns(for_files), _compile_patterns(lines)))
    return rules


def _compile_patterns(lines: list[str]) -> GitIgnoreSpec:
    patterns: list[Any] = []
    for line in lines:
        if line.strip("!/"):
            with suppress(ValueError):  # git also skips a line that it cannot parse
                marked = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/")) + _END
                patterns += GitIgnoreSpec.from_lines([marked]).patterns
    return GitIgnoreSpec(patterns)
