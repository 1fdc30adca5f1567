"""Renders a plan for PBS. Every function here is pure."""

from __future__ import annotations

from launcher.config.plan import Plan
from launcher.sites import Partition, Site
from launcher.state.folder_store import FolderStore
from launcher.util.units import MIB


def header(plan: Plan, site: Site) -> list[str]:
    asked = plan.resources
    partition = site.partitions.get(asked.partition, Partition())
    chunk = [str(asked.nodes), partition.select]
    if not partition.whole:
        chunk += [f"ncpus={asked.cpus}", f"mem={-(-asked.memory // MIB)}mb"]
        chunk += [f"{site.pbs.gpus}={asked.gpus}"] if asked.gpus and site.pbs.gpus else []
    seconds = asked.time or 0
    directives = {
        "-N ": plan.job_name,
        "-q ": asked.partition if partition.queue is None else partition.queue,
        "-A ": asked.account,
        "-l select=": ":".join(filter(None, chunk)),
        # Left alone, PBS puts several chunks on one host.
        "-l place=": site.pbs.place,
        "-l walltime=": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        "-r ": "n",
        "-j ": "oe",
    }
    lines = [option + value for option, value in directives.items() if value]
    return [f"#PBS {line}" for line in [*lines, *site.pbs.directives]]


def fan_out(plan: Plan, record: FolderStore) -> list[str]:
    script, count = record.runtime / "pbs-nodes.sh", plan.resources.nodes
    return ["bash", str(script), str(record.attempt.folder), str(count)]
