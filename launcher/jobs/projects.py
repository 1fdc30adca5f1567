"""Makes a submitted job run the user's projects from the folder that it is submitted with."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.build.file_listing import Listing
from launcher.config.plan import Plan, PlannedProject
from launcher.errors import ConfigError
from launcher.node.protocol.project_hook import SUBMITTED
from launcher.util.progress import log

_CODE = re.compile(r".*\.(py|pyx|c|cc|cpp|cxx|cu|cuh|f|f90|h|hpp|rs)", re.S)


def project_variables(
    plan: Plan, projects: Sequence[PlannedProject], workdir: Path | None
) -> dict[str, str]:
    """Returns a job's variables. It warns of each project whose older code the job would run."""
    submitted = {}
    follows_project = plan.takes_updates and plan.origin and plan.origin.choice
    for project in projects:
        relative = _place_in(workdir, project) if workdir else None
        if relative:
            submitted[project.name] = relative
        elif not follows_project and (plan.snapshot or not project.live):
            _warn_if_edited(project, plan)
    # Ray would expand a `$` in the value.
    return {SUBMITTED: json.dumps(submitted).replace("$", r"\u0024")} if submitted else {}


def _place_in(workdir: Path, project: PlannedProject) -> str | None:
    """Returns where a live project is in the working folder, which may be another checkout."""
    if not project.live:
        return None
    candidates: Sequence[Path] = (Path(project.folder), (workdir / project.relative).resolve())
    for folder in candidates:
        if folder.is_relative_to(workdir) and (folder / project.live.marker).exists():
            return str(folder.relative_to(workdir))
    return None


def _warn_if_edited(project: PlannedProject, plan: Plan) -> None:
    folder = Path(project.folder)
    with suppress(ConfigError, OSError):  # the folder may be on another machine
        code = (name for name in Listing(folder, sys.maxsize).names() if _CODE.fullmatch(str(name)))
        edited = next((n for n in code if (folder / n).stat().st_mtime > plan.created_at), None)
        if edited:
            advice = f"--workdir {folder}" if project.live else "start the cluster again"
            log.warning(
                "%s has changed since %s started, and the job runs the older %s\n  try: %s",
                folder / edited,
                plan.name,
                project.name,
                advice,
            )
