"""A cluster as one step of an allocation that the user already holds. The job stays theirs."""

from __future__ import annotations

import os
import re

from launcher.backends.base import JobState, job_script
from launcher.backends.batch import process
from launcher.backends.batch.existing_allocation import Shape, fit_within
from launcher.backends.slurm.scheduler import call, logged_verdict, outside_any_job, state_of
from launcher.backends.slurm.script import fan_out
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import HERE
from launcher.sites import Site
from launcher.state.folder_store import Allocation, FolderStore
from launcher.util.units import MIB, parse_size

QUEUED = False


def size(request: Request, dry_run: bool) -> Resources:
    job = request.site.job_around_us()
    nodes, shapes = _from_variables(request) if dry_run else _from_scheduler(job)
    return fit_within(request, job, "SLURM_JOB_ID", nodes, shapes, dry_run)


def render(plan: Plan, site: Site, record: FolderStore) -> str:
    # The caller's shell may itself be a step that holds every CPU.
    options = (f"--jobid={plan.resources.within}", "--overlap")
    return job_script(site, record, [], fan_out(plan, record, *options))


def submit(record: FolderStore) -> Allocation:
    return process.start(record, outside_any_job(), record.plan.resources.within)


def ask(record: FolderStore) -> JobState:
    allocation, end_reason = record.allocation(), logged_verdict(record)
    if record.read_state().finished or not allocation:
        alive = False
    elif not record.host.ssh and process.is_here(allocation):
        alive = process.is_alive(allocation)
    else:
        state = state_of(record.host, allocation.job)[0]
        alive = state in ("RUNNING", "SUSPENDED", "COMPLETING")
    return JobState("running" if alive else "ended", end_reason=end_reason)


def cancel(record: FolderStore, force: bool = False) -> None:
    job, host = record.plan.resources.within, record.host
    steps = call(host, "squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i|%j")
    for step, _, name in (line.partition("|") for line in steps.splitlines()):
        if name == record.plan.job_name:
            call(host, "scancel", "--quiet", "--signal=TERM", step)


def parse_allocation(text: str) -> tuple[int, list[Shape]]:
    """The node count, and each kind of node's CPUs, GPUs and memory, from `scontrol -d`."""
    shapes = []
    for cpu_ids, memory, gres in re.findall(
        r"^ +Nodes=\S+ CPU_IDs=(\S+) Mem=(\d+)(.*)", text, re.M
    ):
        spans = [[int(end) for end in span.split("-")] for span in cpu_ids.split(",")]
        gpus = re.findall(r"[=,]gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)", gres.strip())
        cpus = sum(span[-1] - span[0] + 1 for span in spans)
        shapes.append((cpus, sum(map(int, gpus)), int(memory) * MIB))
    nodes = re.search(r"\bNumNodes=(\d+)", text)
    return int(nodes[1]) if nodes else 0, shapes


def _from_scheduler(job: str) -> tuple[int, list[Shape]]:
    try:
        text = call(HERE, "scontrol", "--details", "show", "job", job)
    except SchedulerError as error:
        if "Invalid job id" not in error.detail:
            raise
        text = ""
    if "JobState=RUNNING" not in text:
        raise RequestError(
            f"SLURM_JOB_ID names job {job}, which is not running",
            hint="leave this shell, or unset SLURM_JOB_ID to queue a new job",
        )
    nodes, shapes = parse_allocation(text)
    if not shapes:
        raise SchedulerError(f"cannot tell what job {job} holds", detail=text)
    # Where Slurm does not count memory, it says 0.
    return nodes, [(cpus, gpus, memory or cpus * 2048 * MIB) for cpus, gpus, memory in shapes]


def _from_variables(request: Request) -> tuple[int, list[Shape]]:
    """An estimate for --dry-run, which asks nobody."""

    def number(variable: str, default: int) -> int:
        match = re.match(r"\d+", os.environ.get(variable, ""))
        return int(match[0]) if match else default

    cpus = number("SLURM_JOB_CPUS_PER_NODE", 1)
    usual = parse_size(str(request.site.defaults.memory_per_cpu)) // MIB
    memory = number("SLURM_MEM_PER_NODE", 0) or cpus * number("SLURM_MEM_PER_CPU", usual)
    return number("SLURM_JOB_NUM_NODES", 1), [(cpus, number("SLURM_GPUS_ON_NODE", 0), memory * MIB)]
