"""A cluster on the hosts of a PBS job that the user already holds."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict

from launcher.backends.base import JobState
from launcher.backends.batch import process
from launcher.backends.batch.existing_allocation import fit_within, not_running
from launcher.backends.batch.scheduler import InAllocation
from launcher.backends.pbs import qstat
from launcher.backends.pbs.rules import PbsRules
from launcher.config.plan import NodeShape, Resources
from launcher.config.request import Request
from launcher.hosts import HERE
from launcher.sites import Partition, Site
from launcher.state.folder_store import FolderStore

JOB_VARIABLE = "PBS_JOBID"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


class PbsStep(InAllocation):
    def enclosing_job_id(self) -> str:
        # PBS_JOBID alone proves nothing: HLRS has its users export it on their laptops.
        return os.environ.get(JOB_VARIABLE, "") if "PBS_ENVIRONMENT" in os.environ else ""

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources:
        site = request.site
        if dry_run:
            attributes = {"exec_vnode": f"(here:ncpus={os.environ.get('NCPUS', 1)})"}
        else:
            attributes = qstat.look_up(HERE, request.enclosing_job_id)
            if attributes.get("job_state") != "R":
                raise not_running(JOB_VARIABLE, request.enclosing_job_id)
        whole = _whole_nodes(site, attributes)
        shapes = [
            NodeShape(
                cpus=whole.cpus or held.cpus,
                gpus=whole.gpus or held.gpus,
                memory=whole.memory_bytes or held.memory or held.cpus * site.defaults.bytes_per_cpu,
            )
            for held in parse_vnodes(attributes["exec_vnode"], site.rules(PbsRules).gpus)
        ]
        partition = _partition_of(site, attributes)
        return fit_within(request, JOB_VARIABLE, len(shapes), shapes, dry_run, partition)

    def environment(self) -> dict[str, str]:
        variables = dict(os.environ)
        if variables.get("OMP_NUM_THREADS") == variables.get("NCPUS"):
            # PBS has set it, and it would give every task all the cores.
            variables.pop("OMP_NUM_THREADS", None)
        return variables

    def poll(self, store: FolderStore) -> JobState:
        return qstat.job_from(qstat.look_up(store.host, store.plan.resources.within))

    def cancel(self, store: FolderStore) -> None:
        # From another host there is nothing to signal, and the nodes see the outcome's file.
        if not store.ssh:
            process.terminate(store.allocation())


def parse_vnodes(text: str, gpu_resource: str) -> list[NodeShape]:
    """Each host's share, from `exec_vnode`. A host can have several chunks and several vnodes."""
    hosts: dict[str, Counter[str]] = defaultdict(Counter)
    for vnode in re.findall(r"[^()+]+", text):
        held = hosts[re.split(r"[\[:]", vnode)[0]]
        for resource, number, unit in re.findall(r":(\w+)=(\d+)([kmgt]?)b?(?=:|$)", vnode, re.I):
            held[resource] += int(number) * _UNITS[unit.lower()]
    return [
        NodeShape(held["ncpus"] or 1, held[gpu_resource], held["mem"]) for held in hosts.values()
    ]


def _partition_of(site: Site, attributes: qstat.Attributes) -> str:
    """The name of the profile's entry for the job's type of node, or else for its queue."""
    selected = set(re.split("[:+]", attributes.get("Resource_List.select", "")))
    for name, partition in site.partitions.items():
        if partition.select and selected.issuperset(partition.select.split(":")):
            return name
    for name, partition in site.partitions.items():
        queue = name if partition.queue is None else partition.queue
        if not partition.select and queue == attributes.get("queue"):
            return name
    return ""


def _whole_nodes(site: Site, attributes: qstat.Attributes) -> Partition:
    """The profile's entry for the type of node that the job asked for, if it got them whole.

    PBS counts no CPUs or memory for such a job.
    """
    asked = " ".join(attributes.values())
    for partition in site.partitions.values():
        if partition.whole and partition.select.split(":")[0] in asked:
            return partition
    return Partition()
