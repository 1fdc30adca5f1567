"""A cluster on the hosts of a PBS job that the user already holds. The job stays theirs."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict

from launcher.backends.base import JobState, job_script
from launcher.backends.batch import process
from launcher.backends.batch.existing_allocation import Shape, fit_within
from launcher.backends.pbs import qstat
from launcher.backends.pbs.script import fan_out
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError
from launcher.hosts import HERE
from launcher.sites import Partition, Site
from launcher.state.folder_store import Allocation, FolderStore
from launcher.util.units import parse_size

QUEUED = False
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def size(request: Request, dry_run: bool) -> Resources:
    site, job = request.site, request.site.job_around_us()
    if dry_run:
        vnodes, asked = f"(here:ncpus={os.environ.get('NCPUS', 1)})", ""
    elif (found := qstat.look_up(HERE, job)).get("job_state") == "R":
        vnodes, asked = found["exec_vnode"], " ".join(found.values())
    else:
        raise RequestError(
            f"PBS_JOBID names job {job}, which is not running",
            hint="leave this shell, or unset PBS_JOBID to queue a new job",
        )
    # Where nodes are handed out whole, the job asked for a type of node and PBS counts nothing.
    wholes = (p for p in site.partitions.values() if p.whole and p.select.split(":")[0] in asked)
    whole = next(wholes, Partition())
    per_cpu = parse_size(str(site.defaults.memory_per_cpu))
    shapes = [
        (
            whole.cpus or cpus,
            whole.gpus or gpus,
            parse_size(str(whole.memory)) if whole.memory else memory or cpus * per_cpu,
        )
        for cpus, gpus, memory in parse_vnodes(vnodes, site.pbs.gpus)
    ]
    return fit_within(request, job, "PBS_JOBID", len(shapes), shapes, dry_run)


def render(plan: Plan, site: Site, record: FolderStore) -> str:
    return job_script(site, record, [], fan_out(plan, record))


def submit(record: FolderStore) -> Allocation:
    env = dict(os.environ)
    if env.get("OMP_NUM_THREADS") == env.get("NCPUS"):
        env.pop("OMP_NUM_THREADS", None)  # PBS's, which would give every task all the cores
    return process.start(record, env, record.plan.resources.within)


def ask(record: FolderStore) -> JobState:
    allocation = record.allocation()
    if record.read_state().finished or not allocation:
        return JobState("ended")
    if not record.host.ssh and process.is_here(allocation):
        return JobState("running" if process.is_alive(allocation) else "ended")
    return qstat.job_from(qstat.look_up(record.host, allocation.job))


def cancel(record: FolderStore, force: bool = False) -> None:
    """From another host there is nothing to signal, and the nodes find the outcome on file."""
    if not record.host.ssh:
        process.terminate(record.allocation())


def parse_vnodes(text: str, gpus: str) -> list[Shape]:
    """Each host's share, from `exec_vnode`. A host can have several chunks, and several vnodes."""
    hosts: dict[str, Counter[str]] = defaultdict(Counter)
    for vnode in re.findall(r"[^()+]+", text):
        held = hosts[re.split(r"[\[:]", vnode)[0]]
        for resource, number, unit in re.findall(r":(\w+)=(\d+)([kmgt]?)b?(?=:|$)", vnode, re.I):
            held[resource] += int(number) * _UNITS[unit.lower()]
    return [(held["ncpus"] or 1, held[gpus], held["mem"]) for held in hosts.values()]
