"""How the head of pods keeps every node's results, and the names under which they are pulled.

A root is a folder on a volume, or in the head's own pod. `output/` in it is the head's
LAUNCHER_OUTPUT_DIR, and `gathered/NODE/PLACE/` is a copy of what a node wrote in one place.
"""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Literal, Mapping, NamedTuple

from .pod_layout import CLUSTER

GATHERED = "gathered"
HEAD = "head"  # the NODE of every head, since a pod that replaces one has another name
OUTPUT, WORKDIR, RAY_RESULTS = "output", "workdir", "ray_results"  # the places, with `jobs`
REPORT = CLUSTER / "results.json"

Stage = Literal[
    "running",  # the nodes may hold files that the head knows nothing of
    "gathering",  # the cluster is ending, and they are sending those
    "gathered",
    "offered",  # the head waits for a client to pull what would be lost
]


class Report(NamedTuple):
    """What has become of the results. It is stored as a JSON object, at REPORT."""

    stage: Stage = "running"
    lost: str = ""  # what is lost if the pods go now, and why, in words for the user
    is_claim_spare: bool = False  # whether all the results have moved into a ConfigMap
    pulled_to: str = ""  # where a client has put those that had no other place

    @property
    def is_busy(self) -> bool:
        return self.stage in ("gathering", "offered")


def pulled_names(times: Mapping[str, float]) -> dict[str, str]:
    """Returns the name for each of a root's files, given their times of last change.

    They are laid out as if the nodes had shared their folders. Where several wrote to one path,
    the last has it, and the files of the others go under `nodes/NODE/PLACE/`.
    """
    names = {}
    files: set[PurePosixPath] = set()
    folders: set[PurePosixPath] = set()
    for stored in sorted(times, key=lambda each: (-times[each], each)):
        parts = stored.split("/")
        node, place, *rest = [HEAD, *parts] if parts[0] == OUTPUT else parts[1:]
        name = PurePosixPath("" if place == OUTPUT else place, *rest)
        aside = "nodes"
        while name in files or name in folders or files.intersection(name.parents):
            name = PurePosixPath(aside, node, place, *rest)
            aside += "_"
        files.add(name)
        folders.update(name.parents)
        names[stored] = str(name)
    return names
