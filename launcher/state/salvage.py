"""Pieces a plan together from the rest of a cluster's folder, when plan.json is damaged."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from launcher.config.plan import Plan, Resources
from launcher.hosts import Host
from launcher.state.store import parse_json

_UNKNOWN = "?"
_TIMEOUT_SECONDS = 60


def salvaged_plan(host: Host, folder: Path) -> Plan | None:
    """Returns enough of a plan to follow, stop and pull the cluster, or None if too much is lost.

    It names no scheduler, so the job is acted on only if it has the unique name from its script.
    """
    profile, script = host.read(folder / "site.json", folder / "job.sh")
    site = parse_json(profile, dict[str, Any])
    if not site or not script:
        return None
    name = folder.parent.name
    job_name = re.search(rf"{re.escape(name)}\.[0-9a-f]{{8}}\b", script.decode(errors="replace"))
    made = int(host.check_output('stat -c %Y "$1"', folder / "job.sh"))
    nodes = len(host.glob(folder, "attempts/1/nodes/*"))
    has_output = any(
        host.read_from(folder / "attempts/1" / log, 0, 1) for log in ("stdout", "stderr")
    )
    return Plan(
        name=name,
        job_name=job_name[0] if job_name else str(folder),
        created=datetime.fromtimestamp(made, timezone.utc).isoformat(timespec="milliseconds"),
        site=site["name"],
        backend=site["backend"],
        queued=bool(host.glob(folder, "allocations/1.submit")),
        resources=Resources(nodes=max(nodes, 1), cpus=0, gpus=0, memory=0, time=None),
        command=(_UNKNOWN,) if has_output else (),
        workdir=str(folder / "workdir"),
        environment=_UNKNOWN,
        mounts=(),
        auth=True,
        timeline=False,
        interface="",
        start_timeout=_TIMEOUT_SECONDS,
        lost_timeout=_TIMEOUT_SECONDS,
        snapshot=bool(host.glob(folder, "workdir.taken")),
        max_restarts=len(host.glob(folder, "allocations/*.sh")),
    )
