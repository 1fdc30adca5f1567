"""Tells whether the current folder is the one that started a cluster."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

from launcher.state.store import ClusterStore
from launcher.util import paths

# `inside` is the cluster itself, as for a command in its shell or its notebook.
Whose = Literal["own", "inside", "another project", "no project"]
_PROJECT_FILES = (
    ".git",
    "environment.yaml",
    "environment.yml",
    "launcher.toml",
    "pixi.toml",
    "pylock.toml",
    "pyproject.toml",
    "requirements.txt",
    "setup.py",
)


def whose_folder(store: ClusterStore) -> Whose:
    plan = store.plan
    if os.environ.get("LAUNCHER_CLUSTER") == plan.name:
        return "inside"
    folders = _up_to_repository(Path.cwd())
    if plan.origin and is_origins_machine(store):
        top = plan.origin.workdir or plan.origin.folder
        if str(folders[0]) == plan.origin.folder or Path(top) in folders:
            return "own"
    home = paths.home()
    below_home = (each for each in folders if not home.is_relative_to(each))
    has_project = any(os.path.exists(each / name) for each in below_home for name in _PROJECT_FILES)
    return "another project" if has_project else "no project"


def is_origins_machine(store: ClusterStore) -> bool:
    """Returns False if the paths that `up` has saved cannot be this user's on this machine."""
    plan = store.plan
    runs_in_place = plan.origin and plan.origin.workdir and not plan.snapshot
    return not (store.other_owner or (runs_in_place and not store.is_on_this_machine))


def _up_to_repository(folder: Path) -> list[Path]:
    """A repository inside a project's folder is a project of its own."""
    folders = [folder, *folder.parents]
    is_top = [os.path.isdir(each / ".git") for each in folders]
    return folders[: is_top.index(True) + 1] if any(is_top) else folders
