"""Installs the user's editable projects for one node: their metadata, commands and import paths."""

from __future__ import annotations

import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import Mapping, Sequence

from .constants import PROJECTS_VARIABLE
from .errors import NodeError
from .schema import Project

_SCRIPT = """#!{python}
import sys
from functools import reduce
from importlib import import_module

if __name__ == "__main__":
    sys.exit(reduce(getattr, {attributes!r}, import_module({module!r}))())
"""


def files_for(projects: Sequence[Project], workdir: str, python: str) -> dict[str, bytes]:
    """Returns the files of a folder that makes the live ones importable, and its `bin`."""
    texts = {}
    places = {}
    for project in projects:
        layout = project["live"]
        if not layout:
            continue
        folder = _folder_of(project, workdir)
        places[project["name"]] = {
            "folder": folder,
            "roots": layout["roots"],
            "marker": layout["marker"],
        }
        for name, text in layout["files"].items():
            texts[name if ".dist-info/" in name else f"launcher-generated/{name}"] = text
        for name, target in layout["scripts"].items():
            module, _, attributes = target.partition("[")[0].replace(" ", "").partition(":")
            script = _SCRIPT.format(python=python, module=module, attributes=attributes.split("."))
            texts[f"bin/{os.path.basename(name)}"] = script
    if not places:
        return {}
    texts["launcher-projects.json"] = json.dumps(places)
    texts["launcher-projects.pth"] = "import _launcher_projects; _launcher_projects.activate()\n"
    files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    hook = pkgutil.get_data(__name__.rpartition(".")[0], "project_hook.py")
    return {**files, "_launcher_projects.py": hook or b""}


def install(
    projects: Sequence[Project], workdir: str, folder: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Writes those files to `folder`, and returns the variables to add to `env`.

    Raises NodeError if a project's code is not on this node.
    """
    require_present(projects, workdir)
    files = files_for(projects, workdir, sys.executable)
    if not files:
        return {}
    if not folder.exists():  # running processes may be reading it
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
            (folder / name).chmod(0o755 if name.startswith("bin/") else 0o644)
    return variables_for(folder, env)


def require_present(projects: Sequence[Project], workdir: str) -> None:
    for project in projects:
        source = _folder_of(project, workdir)
        if project["live"] and not os.path.exists(os.path.join(source, project["live"]["marker"])):
            raise NodeError(
                f"the project {project['name']} is not in {source} on this node\n"
                "try: keep it on storage that the nodes share, or give --snapshot"
            )


def variables_for(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    return {PROJECTS_VARIABLE: str(folder), "PATH": f"{folder}/bin:{env.get('PATH', os.defpath)}"}


def _folder_of(project: Project, workdir: str) -> str:
    return os.path.normpath(os.path.join(workdir, project["relative"]))
