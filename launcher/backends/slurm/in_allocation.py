"""A cluster as one step of a Slurm job that the user already holds."""

from __future__ import annotations

import os
import re

from launcher.backends.base import JobState
from launcher.backends.batch.existing_allocation import fit_within, not_running
from launcher.backends.batch.scheduler import InAllocation
from launcher.backends.slurm.commands import SQUEUE, Client
from launcher.backends.slurm.variables import JOB_VARIABLES, but_for_commands
from launcher.config.plan import NodeShape, Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import HERE
from launcher.state.folder_store import FolderStore
from launcher.util.units import GIB, MIB

_JOB_VARIABLE = "SLURM_JOB_ID"
# For a Slurm that does not count memory, and so says 0.
_ASSUMED_MEMORY_PER_CPU = 2 * GIB


class SlurmStep(InAllocation):
    def enclosing_job_id(self) -> str:
        return os.environ.get(_JOB_VARIABLE, "")

    def resolve_resources(self, request: Request, dry_run: bool) -> Resources:
        if dry_run:
            if "SLURM_HET_SIZE" in os.environ:
                raise _heterogeneous(request.enclosing_job_id)
            nodes, shapes = _estimate_from_variables(request)
            partition = os.environ.get("SLURM_JOB_PARTITION", "")
        else:
            nodes, shapes, partition = _ask_slurm(request.enclosing_job_id)
        return fit_within(request, _JOB_VARIABLE, nodes, shapes, dry_run, partition)

    def environment(self) -> dict[str, str]:
        is_of_job = re.compile(but_for_commands(JOB_VARIABLES)).fullmatch
        return {name: value for name, value in os.environ.items() if not is_of_job(name)}

    def poll(self, store: FolderStore) -> JobState:
        jobs = f"--jobs={store.plan.resources.within}"
        state = Client(store.host).call_about_job(*SQUEUE, jobs, "--format=%T").strip()
        return JobState("running" if state in ("RUNNING", "SUSPENDED", "COMPLETING") else "ended")

    def cancel(self, store: FolderStore) -> None:
        jobs = f"--jobs={store.plan.resources.within}"
        client = Client(store.host)
        steps = client.call("squeue", "--all", "--noheader", "--steps", jobs, "--format=%i|%j")
        for line in steps.splitlines():
            step, _, name = line.partition("|")
            if name == store.plan.job_name:
                client.call("scancel", "--quiet", "--signal=TERM", step)


def parse_allocation(text: str) -> tuple[int, list[NodeShape]]:
    """The number of nodes, and the shape of each kind of node, from `scontrol --details`."""
    shapes = []
    lines = re.findall(r"^ +Nodes=\S+ CPU_IDs=(\S+) Mem=(\d+)(.*)", text, re.MULTILINE)
    for cpu_ids, memory, gres in lines:
        spans = [[int(end) for end in span.split("-")] for span in cpu_ids.split(",")]
        cpus = sum(span[-1] - span[0] + 1 for span in spans)
        gpus = re.findall(r"[=,]gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)", gres.strip())
        shapes.append(NodeShape(cpus, sum(map(int, gpus)), int(memory) * MIB))
    nodes = re.search(r"\bNumNodes=(\d+)", text)
    return int(nodes[1]) if nodes else 0, shapes


def _ask_slurm(job_id: str) -> tuple[int, list[NodeShape], str]:
    """The job's number of nodes, what a step can use of each kind of node, and its partition."""
    text = Client(HERE).call_about_job("scontrol", "--details", "show", "job", job_id)
    if "JobState=RUNNING" not in text:
        raise not_running(_JOB_VARIABLE, job_id)
    if re.search(r"^JobId=\d+ HetJobId=", text, re.MULTILINE):
        raise _heterogeneous(job_id)
    nodes, shapes = parse_allocation(text)
    if not shapes:
        raise SchedulerError(f"cannot tell what job {job_id} holds", detail=text)
    partition = re.search(r"^ +Partition=(\S+)", text, re.MULTILINE)
    return nodes, [_usable(shape) for shape in shapes], partition[1] if partition else ""


def _usable(held: NodeShape) -> NodeShape:
    """What a step can use of a node's share of the job."""
    # With --hint=nomultithread, scontrol lists every thread of a core, and a step gets only one.
    # The variable counts those that a step gets, as in `4(x2),2`.
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = min([held.cpus, *map(int, counts)])
    return NodeShape(cpus, held.gpus, held.memory or cpus * _ASSUMED_MEMORY_PER_CPU)


def _heterogeneous(job_id: str) -> RequestError:
    return RequestError(
        f"job {job_id}, which this shell is in, is a heterogeneous job, and launcher cannot run"
        " inside one",
        hint=f"an allocation with one component; or unset {_JOB_VARIABLE} to queue a new job",
    )


def _estimate_from_variables(request: Request) -> tuple[int, list[NodeShape]]:
    """For --dry-run, which does not call Slurm."""

    def number(variable: str, default: int) -> int:
        match = re.match(r"\d+", os.environ.get(variable, ""))
        return int(match[0]) if match else default

    cpus = number("SLURM_JOB_CPUS_PER_NODE", 1)
    per_cpu = number("SLURM_MEM_PER_CPU", request.site.defaults.bytes_per_cpu // MIB)
    memory = number("SLURM_MEM_PER_NODE", 0) or cpus * per_cpu
    shape = NodeShape(cpus, number("SLURM_GPUS_ON_NODE", 0), memory * MIB)
    return number("SLURM_JOB_NUM_NODES", 1), [shape]
