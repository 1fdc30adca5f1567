"""Lists all that would be lost if Ray were started again."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from ..host.children import Children
from ..ray.dashboard_api import get_json, live_entries

# Ray's libraries leave these behind, and make them again when they need them.
_HOUSEKEEPERS = (
    "ActorLocationTracker",
    "AutoscalingRequester",
    "JobSupervisor",
    "TrainStateActor",
    "_AutoscalingCoordinatorActor",
    "_StatsActor",
)


def processes_on_node(children: Children) -> list[str]:
    return [f"the process {name} (pid {pid})" for pid, name in children.of_user().items()]


def work_in_ray(dashboard: str, env: Mapping[str, str]) -> list[str]:
    """An object needs no entry of its own, as it lives only as long as its driver or its actor."""
    try:
        jobs = get_json(f"{dashboard}/api/jobs/", env)
        actors = live_entries(dashboard, "actors", "DEAD", env)
        groups = live_entries(dashboard, "placement_groups", "REMOVED", env)
    except (OSError, ValueError) as error:
        return [f"whatever Ray holds, as it cannot be asked ({error})"]
    found = []
    for job in jobs:
        if job["status"] in ("PENDING", "RUNNING"):
            name = job["submission_id"]
            found.append(f"the job {name}" if name else f"the driver {job['job_id']}")
    for actor in actors:
        if actor["class_name"] not in _HOUSEKEEPERS:
            found.append(f"the actor {actor['name'] or actor['class_name']}")
    names = (group["name"] or group["placement_group_id"] for group in groups)
    return found + [f"the placement group {name}" for name in names]


def work_in_jupyter(settings_file: Path) -> list[str]:
    from ..ray import jupyter_activity  # it loads HTTP, which most heads can do without

    try:
        found = jupyter_activity.kernels_and_terminals(settings_file)
    except (OSError, ValueError) as error:
        return [f"whatever JupyterLab holds, as it cannot be asked ({error})"]
    return [f"a {'kernel' if 'id' in each else 'terminal'} of JupyterLab" for each in found]
