"""Lists the files of a user's folder that are to be copied, following git's ignore rules."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.build.artifact import SUFFIXES, manifest_path
from launcher.build.git_ignores import Repository, global_ignore_file, repository_at
from launcher.build.ignore_files import IgnoreFile, ignore_files_in, verdict_of
from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.units import counted, show_size

OWN_IGNORE_FILE = ".launcherignore"
MOST_FILES = 50_000
_ALWAYS_IGNORED = {".git", "__pycache__", ".DS_Store"}
# These mark an installed environment or a tool's cache. Neither works on another machine.
_MARKER_FILES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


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
        for path, size in self._entries():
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

    def _entries(self) -> Iterator[tuple[Path, int]]:
        with ExitStack() as stack:
            yield from self._walk(self.folder, _Rules.of_top(self.folder, stack))

    def _walk(self, folder: Path, rules: _Rules) -> Iterator[tuple[Path, int]]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path = Path(entry.path)
            if entry.name in _ALWAYS_IGNORED or path in self.left_out:
                continue
            if not entry.is_dir(follow_symlinks=False):
                is_wanted = not (rules.ignore(path, is_folder=False) or _is_artifact(path))
                if is_wanted and (entry.is_symlink() or entry.is_file()):
                    yield path, entry.stat(follow_symlinks=False).st_size
                continue
            is_ignored = rules.ignore(path, is_folder=True)
            if is_ignored and not any(file.brings_back_from(path) for file in rules.own):
                continue
            if not any(os.path.exists(path / mark) for mark in _MARKER_FILES):
                yield path, 0
                with ExitStack() as stack:
                    yield from self._walk(path, rules.inside(path, is_ignored, stack))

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


@dataclass(frozen=True)
class _Rules:
    """What decides about the entries of one folder.

    Attributes:
        own: The .launcherignore files from the top down. They have the last word.
        repository: The git that decides otherwise, if it can be asked.
        gits: git's ignore files, for where it cannot.
        ignores_rest: Whether the folder is ignored, and is entered only for what a `!` names.
    """

    own: Sequence[IgnoreFile] = ()
    repository: Repository | None = None
    gits: Sequence[IgnoreFile] = ()
    ignores_rest: bool = False

    @classmethod
    def of_top(cls, folder: Path, stack: ExitStack) -> _Rules:
        """Returns the rules in `folder`, with those that it inherits from its repository."""
        way = [folder, *folder.parents]
        top = next((each for each in way if os.path.exists(each / ".git")), folder)
        rules = cls().inside(top, False, stack)
        for step in reversed(way[: way.index(top)]):
            # The user asked for this folder, so the rules that would ignore it are dropped.
            if rules.ignore(step, is_folder=True):
                return cls(gits=_global_ignores(folder)).inside(folder, False, stack)
            rules = rules.inside(step, False, stack)
        return rules

    def ignore(self, path: Path, is_folder: bool) -> bool:
        verdict = verdict_of(self.own, path, is_folder)
        if verdict is not None or self.ignores_rest:
            return verdict is not False
        if self.repository:
            return self.repository.ignores(path)
        return bool(verdict_of(self.gits, path, is_folder))

    def inside(self, folder: Path, is_ignored: bool, stack: ExitStack) -> _Rules:
        """Returns the rules in one of these entries. `stack` ends any git that it starts."""
        rules = replace(self, ignores_rest=is_ignored)
        if os.path.exists(folder / ".git"):
            excluded = ignore_files_in(folder, ".git/info/exclude")
            repository = stack.enter_context(repository_at(folder))
            rules = replace(rules, repository=repository, gits=_global_ignores(folder) + excluded)
        elif self.repository and self.repository.ignores(folder):
            rules = replace(rules, repository=None)  # git would ignore all that a `!` brought back
        own = [*rules.own, *ignore_files_in(folder, OWN_IGNORE_FILE)]
        return replace(rules, own=own, gits=[*rules.gits, *ignore_files_in(folder, ".gitignore")])


def _global_ignores(folder: Path) -> list[IgnoreFile]:
    file = global_ignore_file(folder)
    return [IgnoreFile(file, folder)] if os.path.isfile(file) else []
