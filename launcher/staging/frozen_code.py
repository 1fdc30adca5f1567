"""Reads the code of a command that runs in the user's own folder, as it is at `up`.

node/host/frozen_code.py unpacks it on each node, where node/hooks/frozen_code.py serves it.
"""

from __future__ import annotations

import itertools
import marshal
import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from launcher.build.ignore_rules import IgnoreRules, is_installed, repository_around
from launcher.config.command import possible_paths, script_of
from launcher.node.protocol.constants import CONFIGURATION_SUFFIXES, LARGEST_CODE_FILE
from launcher.util.progress import log
from launcher.util.units import MIB

_FULLEST_FOLDER = 20_000  # a fuller one holds data and not code
# The search stops here, so that even a whole home can be the working folder.
_MOST_ENTRIES = 200_000
_MOST_BYTES = 200 * MIB
_OTHER_SUFFIXES = (*CONFIGURATION_SUFFIXES, ".sh", ".bash")
_MARSHAL_VERSION = 2  # every Python reads it, and the same files give the same bytes


def freeze(command: Sequence[str], workdir: Path, projects: Sequence[str]) -> bytes:
    """Returns the contents of the command's code, by their paths, in marshal's format."""
    contents = {}
    size = 0
    for path in code_paths(command, workdir, projects):
        data = _contents_of(path)
        if data is not None:
            contents[os.fsencode(path)] = data
            size += len(data)
        if size > _MOST_BYTES:
            _warn_of_rest(os.path.dirname(path))
            break
    return marshal.dumps(dict(sorted(contents.items())), _MARSHAL_VERSION)


def code_paths(command: Sequence[str], workdir: Path, projects: Sequence[str]) -> Iterator[str]:
    """Yields the paths of the command's code, each as a real folder and a name.

    That is each Python file near the command, and each configuration file or shell script that git
    tracks or the command names.
    """
    script = script_of(command)
    named = [
        workdir / word
        for word in possible_paths(command)
        if word == script or word.endswith((".py", *_OTHER_SUFFIXES))
    ]
    folders = [workdir, *(file.parent for file in named if file.suffix == ".py")]
    folders += [*map(Path, projects), repository_around(workdir)]
    in_real_folders = [os.path.join(os.path.realpath(file.parent), file.name) for file in named]
    return itertools.chain(in_real_folders, _code_under(folders))


def _contents_of(path: str) -> bytes | None:
    with suppress(OSError):  # the job could not read it either
        facts = os.stat(path)
        if stat.S_ISREG(facts.st_mode) and facts.st_size <= LARGEST_CODE_FILE:
            with open(path, "rb", buffering=0) as file:
                return file.readall()
    return None


def _code_under(folders: Sequence[Path]) -> Iterator[str]:
    """Goes level by level, since code lies nearer to the top than most data."""
    with ExitStack() as stack:
        tops = dict.fromkeys(Path(os.path.realpath(folder)) for folder in folders)
        queue = deque((top, IgnoreRules.of_top(top, stack)) for top in tops if top.is_dir())
        seen = set(tops)
        count = 0
        while queue:
            folder, rules = queue.popleft()
            if count > _MOST_ENTRIES:
                _warn_of_rest(str(folder))
                return
            for entry in _entries_of(folder):
                count += 1
                if entry.name.endswith(".py"):
                    yield entry.path
                elif entry.name.endswith(_OTHER_SUFFIXES):
                    if rules.repository and rules.repository.tracks(entry.path):
                        yield entry.path
                elif _may_hold_code(entry, rules):
                    inner = Path(os.path.realpath(entry))
                    if inner not in seen:
                        seen.add(inner)
                        queue.append((inner, _rules_in(inner, entry, rules, stack)))


def _entries_of(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _FULLEST_FOLDER))
    return []


def _may_hold_code(entry: os.DirEntry[str], rules: IgnoreRules) -> bool:
    """A link, or a folder that is ignored, usually leads to data. It counts if it is a package."""
    if entry.name.startswith(".") or entry.name == "__pycache__":
        return False
    if not (entry.is_symlink() or entry.is_dir()):
        return False
    path = Path(entry.path)
    if entry.is_symlink() or rules.ignore(path, is_folder=True):
        return os.path.exists(path / "__init__.py")
    return not is_installed(path)


def _rules_in(
    folder: Path, entry: os.DirEntry[str], rules: IgnoreRules, stack: ExitStack
) -> IgnoreRules:
    if entry.is_symlink():
        return IgnoreRules.of_top(folder, stack)
    return rules.inside(folder, False, stack)


def _warn_of_rest(folder: str) -> None:
    log.warning(
        "the search for code stopped at %s, so later edits there or deeper will reach the job\n"
        "  try: list the folders of data in .launcherignore",
        folder,
    )
