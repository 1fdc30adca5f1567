"""Lists the files of a user's folder that are to be copied, following git's ignore rules."""

from __future__ import annotations

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.build.artifact import SUFFIXES, manifest_path
from launcher.build.ignore_rules import OWN_IGNORE_FILE, IgnoreRules, is_installed
from launcher.errors import ConfigError
from launcher.node.protocol.trees import SENT_TREE
from launcher.util import paths
from launcher.util.units import counted, show_size

MOST_FILES = 50_000
_ALWAYS_IGNORED = {".git", "__pycache__", ".DS_Store", SENT_TREE}
_CORE_HEADER = re.compile(rb"\x7fELF.{12}\x04\x00", re.DOTALL)


@dataclass(frozen=True)
class Listing:
    """The files under `folder`, without those in `left_out`. They may take `limit` bytes."""

    folder: Path
    limit: int
    left_out: Sequence[Path] = ()

    def names(self) -> list[Path]:
        return list(map(Path, self.facts()))

    def facts(self) -> dict[str, os.stat_result]:
        """Returns the `lstat` of each file and subfolder, by its path relative to the folder.

        Raises ConfigError as soon as they exceed the limit on size or on the number of files.
        """
        if paths.home().resolve().is_relative_to(self.folder):
            raise ConfigError(
                f"{self.folder} would be copied to the site, and your whole home is in it",
                hint="run this in the project's folder, or give --workdir",
            )
        found: dict[str, os.stat_result] = {}
        start = len(os.path.join(self.folder, ""))
        total = 0
        with ExitStack() as stack:
            for entry in self._walk(self.folder, IgnoreRules.of_top(self.folder, stack)):
                facts = found[entry.path[start:]] = entry.stat(follow_symlinks=False)
                total += _size(facts)
                if total > self.limit:
                    sizes = _largest_tops({name: _size(each) for name, each in found.items()})
                    largest = [f"{show_size(size)}  {top}" for top, size in sizes]
                    raise self._too_large(show_size(self.limit), largest)
                if len(found) > MOST_FILES:
                    counts = _largest_tops(dict.fromkeys(found, 1))
                    fullest = [f"{counted(count, 'file')}  {top}" for top, count in counts]
                    raise self._too_large(f"{MOST_FILES:,} files", fullest)
        return found

    def _walk(self, folder: Path, rules: IgnoreRules) -> Iterator[os.DirEntry[str]]:
        # Every command on a running cluster comes here, and a Path for each file would slow it.
        left_out = {each.name for each in self.left_out if each.parent == folder} | _ALWAYS_IGNORED
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name in left_out:
                continue
            if not entry.is_dir(follow_symlinks=False):
                is_by_product = _is_artifact(entry) or _is_core_dump(entry)
                is_wanted = not (is_by_product or rules.ignore(entry.path, is_folder=False))
                if is_wanted and (entry.is_symlink() or entry.is_file()):
                    yield entry
                continue
            path = Path(entry.path)
            is_ignored = rules.ignore(path, is_folder=True)
            if is_ignored and not any(file.brings_back_from(path) for file in rules.own):
                continue
            if not is_installed(path):
                yield entry
                with ExitStack() as stack:
                    yield from self._walk(path, rules.inside(path, is_ignored, stack))

    def _too_large(self, limit: str, largest: list[str]) -> ConfigError:
        return ConfigError(
            f"{self.folder} is over the limit of {limit} for a copy of the working folder",
            detail="\n".join(["the largest so far:", *largest]),
            hint=f"--input for data, and .gitignore or {OWN_IGNORE_FILE} for what the job does not "
            "need; or keep the folder at the site, with --workdir site:PATH",
        )


def _size(facts: os.stat_result) -> int:
    return 0 if stat.S_ISDIR(facts.st_mode) else facts.st_size


def _largest_tops(amounts: dict[str, int]) -> list[tuple[str, int]]:
    """Adds the amounts up by the first part of their paths, and returns the largest three."""
    totals: Counter[str] = Counter()
    for name, amount in amounts.items():
        totals[name.partition("/")[0]] += amount
    return totals.most_common(3)


def _is_artifact(entry: os.DirEntry[str]) -> bool:
    """Returns whether `launcher build` made this file. Artifacts are staged separately."""
    return entry.name.endswith(tuple(SUFFIXES.values())) and manifest_path(Path(entry)).exists()


def _is_core_dump(entry: os.DirEntry[str]) -> bool:
    """A core dump is large, and holds every secret that the crashed process had."""
    if not entry.name.startswith("core") or not entry.is_file():
        return False
    with suppress(OSError), open(entry, "rb") as file:
        return bool(_CORE_HEADER.fullmatch(file.read(18)))
    return False
