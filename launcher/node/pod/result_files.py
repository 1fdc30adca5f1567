"""Finds the files that a pod has written, and that would be lost with it."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from ..host.context import NodeContext
from ..protocol.constants import JOBS_SUBFOLDER
from ..protocol.files import load
from ..protocol.pod_layout import HOME, WORKDIR_TAKEN, kube_settings
from ..protocol.pod_results import OUTPUT, RAY_RESULTS, WORKDIR
from ..protocol.trees import SYNCED_SUFFIX

CLOCK_TICK = 0.02  # two changes within this many seconds can leave the same stamp
Found = Iterator["tuple[str, os.stat_result]"]


class Stamp(NamedTuple):
    """Tells one version of a file from another."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, facts: os.stat_result) -> Stamp:
        return cls(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


def places_of(context: NodeContext) -> dict[str, Path]:
    """Returns the folders in which a command or a task leaves its results."""
    home = context.secrets["environment"].get("HOME") or os.path.expanduser("~")
    return {
        OUTPUT: context.output,
        WORKDIR: Path(context.plan["workdir"]),
        RAY_RESULTS: Path(home, RAY_RESULTS),
        JOBS_SUBFOLDER: context.cluster.submitted,
    }


def unsafe_files(context: NodeContext) -> dict[str, Stamp]:
    """Returns this pod's results by PLACE/PATH, but for those that are where they are kept."""
    settings = kube_settings(context.plan)
    safe = [*settings["shared"], *([str(context.output)] if context.is_head else [])]
    folders = places_of(context)

    def is_safe(path: str | Path) -> bool:
        return f"{os.path.realpath(path)}/".startswith(tuple(f"{each}/" for each in safe))

    found: dict[str, os.stat_result] = {}
    if not is_safe(context.output):
        found.update(walk(folders[OUTPUT], OUTPUT, lambda path: True))
    elif context.is_head and settings["lasting"]:  # a link may lead off the volume
        linked = walk(folders[OUTPUT], OUTPUT, lambda path: not is_safe(path))
        output = folders[OUTPUT].parent
        found.update((name, facts) for name, facts in linked if not is_safe(output / name))

    own = {str(path) for path in (*folders.values(), context.temp_dir, HOME)}
    copies = [(place, folders[place], WORKDIR_TAKEN) for place in (WORKDIR, RAY_RESULTS)]
    for taken in context.cluster.submitted.glob("*/workdir.taken"):
        name = f"{JOBS_SUBFOLDER}/{taken.parent.name}/{WORKDIR}"
        copies.append((name, taken.with_suffix(""), taken))

    def is_foreign(folder: str) -> bool:
        return folder in own or folder.endswith("/__pycache__") or os.path.ismount(folder)

    for top_name, folder, taken in copies:
        if not is_safe(folder):
            since = taken.stat().st_mtime_ns
            # As at other sites, a link is passed over here, since it may lead to a whole data set.
            files = walk(folder, top_name, lambda path: False, is_foreign)
            found.update((name, facts) for name, facts in files if facts.st_ctime_ns > since)
    for name, stamp in (load(Path(f"{folders[WORKDIR]}{SYNCED_SUFFIX}")) or {}).items():
        facts = found.get(f"{WORKDIR}/{name}")
        if facts and [facts.st_size, facts.st_mtime] == stamp:  # an update has written it
            del found[f"{WORKDIR}/{name}"]
    return {name: Stamp.of(facts) for name, facts in found.items()}


def walk(
    top: Path,
    top_name: str,
    follows: Callable[[str], bool],
    skips: Callable[[str], bool] = lambda folder: False,
) -> Found:
    """Yields the regular files under `top`, and the folders that cannot be read, with their names.

    `follows` says which links to follow, and `skips` which folders to leave out.
    """

    def visit(path: str, name: str, ancestors: frozenset[tuple[int, int]]) -> Found:
        try:
            facts = os.lstat(path)
            if stat.S_ISLNK(facts.st_mode) and (not ancestors or follows(path)):
                facts = os.stat(path)
        except OSError:  # it has just been deleted, or it is a broken link
            return
        identity = (facts.st_dev, facts.st_ino)
        if stat.S_ISREG(facts.st_mode):
            yield name, facts
        if not stat.S_ISDIR(facts.st_mode) or identity in ancestors or (ancestors and skips(path)):
            return
        try:
            for entry in os.listdir(path):
                yield from visit(f"{path}/{entry}", f"{name}/{entry}", ancestors | {identity})
        except FileNotFoundError:
            pass
        except OSError:
            yield name, facts

    return visit(str(top), top_name, frozenset())
