"""Decides which files of a user's folder are ignored: by .launcherignore, and else as git does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.build.git_ignores import Repository, global_ignore_file, repository_at
from launcher.build.ignore_files import IgnoreFile, ignore_files_in, verdict_of

OWN_IGNORE_FILE = ".launcherignore"
_MARKER_FILES = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def is_installed(folder: Path) -> bool:
    """Returns whether it is an environment or a tool's cache. Neither works on another machine."""
    return any(os.path.exists(f"{folder}/{mark}") for mark in _MARKER_FILES)


def repository_around(folder: Path) -> Path:
    """Returns the top of the git repository that `folder` is in, or else the folder itself."""
    tops = (each for each in (folder, *folder.parents) if os.path.exists(each / ".git"))
    return next(tops, folder)


@dataclass(frozen=True)
class IgnoreRules:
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
    def of_top(cls, folder: Path, stack: ExitStack) -> IgnoreRules:
        """Returns the rules in `folder`, with those that it inherits from its repository."""
        way = [folder, *folder.parents]
        top = repository_around(folder)
        rules = cls().inside(top, False, stack)
        for step in reversed(way[: way.index(top)]):
            # The user asked for this folder, so the rules that would ignore it are dropped.
            if rules.ignore(step, is_folder=True):
                return cls(gits=_global_ignores(folder)).inside(folder, False, stack)
            rules = rules.inside(step, False, stack)
        return rules

    def ignore(self, path: str | Path, is_folder: bool) -> bool:
        verdict = verdict_of(self.own, path, is_folder)
        if verdict is not None or self.ignores_rest:
            return verdict is not False
        if self.repository:
            return self.repository.ignores(path)
        return bool(verdict_of(self.gits, path, is_folder))

    def inside(self, folder: Path, is_ignored: bool, stack: ExitStack) -> IgnoreRules:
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
    return ignore_files_in(folder, global_ignore_file(folder))
