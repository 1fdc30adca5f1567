"""Puts the user's editable projects on sys.path. Every Python of a cluster runs this as it starts.

projects.py copies it beside their metadata, so it imports nothing of the agent's.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

# `launcher submit` names the projects in a job's own working folder, relative to that folder.
SUBMITTED = "LAUNCHER_SUBMITTED_PROJECTS"
HERE = os.path.dirname(__file__)


class GeneratedModules:
    """Finds a module that a project's build writes, such as _version.py, as a last resort."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        parents = name.split(".")[:-1]
        return PathFinder.find_spec(name, [os.path.join(HERE, "launcher-generated", *parents)])


def _distributions_in(folder: str) -> list[str]:
    try:
        files = os.listdir(folder)
    except OSError:
        return []
    return [file.lower().replace(".", "_") for file in files if file.endswith("-info")]


def _position_of_other_copy(name: str, listings: dict[str, list[str]]) -> int | None:
    """Returns where on sys.path the same distribution is installed, as it may be in an image."""
    start = name.replace("-", "_") + "-"
    for position, folder in enumerate(sys.path):
        if folder not in listings:
            listings[folder] = _distributions_in(folder)
        if any(each.startswith(start) for each in listings[folder]):
            return position
    return None


def activate() -> None:
    with open(os.path.join(HERE, "launcher-projects.json")) as file:
        projects = json.load(file)
    submitted = json.loads(os.environ.get(SUBMITTED) or "{}")
    listings: dict[str, list[str]] = {HERE: []}  # each folder is read once, for all projects
    for name, project in projects.items():
        folder = project["folder"]
        if name in submitted and os.path.exists(os.path.join(submitted[name], project["marker"])):
            folder = submitted[name] = os.path.abspath(submitted[name])
        roots = (os.path.normpath(os.path.join(folder, root)) for root in project["roots"])
        new = [root for root in roots if root not in sys.path]
        position = _position_of_other_copy(name, listings)
        if position is None:
            sys.path += new  # as pip has it, so that the project shadows no other package
        else:
            sys.path[position:position] = [HERE, *new]  # HERE has its metadata
    if submitted:
        os.environ[SUBMITTED] = json.dumps(submitted)  # a child process may start in another folder
    if os.path.isdir(os.path.join(HERE, "launcher-generated")):
        sys.meta_path.append(GeneratedModules)
