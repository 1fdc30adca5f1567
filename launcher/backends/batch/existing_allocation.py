"""Sizes a cluster that runs inside an allocation which the user already holds."""

from __future__ import annotations

from launcher.backends.base import refuse_options
from launcher.config.plan import Resources
from launcher.config.request import Request
from launcher.errors import RequestError
from launcher.util.progress import log
from launcher.util.units import show_size

Shape = tuple[int, int, int]  # a node's CPUs, GPUs and memory


def fit_within(
    request: Request, job: str, variable: str, nodes: int, shapes: list[Shape], dry_run: bool
) -> Resources:
    """`variable` is what says that this shell is in the job."""
    refuse_options(
        request, f"inside the allocation of job {job}", "account", "partition", "max_restarts"
    )
    if len(set(shapes)) > 1:
        log.warning("the nodes of job %s differ; each gives Ray what the smallest has", job)
    options = request.options
    cpus, gpus, memory = (min(values) for values in zip(*shapes, strict=True))
    asked = Resources(
        nodes=options.nodes or nodes,
        cpus=options.cpus or min(cpus, request.size.cpus or cpus),
        gpus=gpus if options.gpus is None else options.gpus,
        memory=options.memory_bytes or min(memory, request.size.memory_bytes or memory),
        time=options.seconds,
        within=job,
    )
    for option, wanted, held, shown in (
        ("nodes", asked.nodes, nodes, nodes),
        ("cpus", asked.cpus, cpus, cpus),
        ("gpus", asked.gpus, gpus, gpus),
        ("memory", asked.memory, memory, show_size(memory)),
    ):
        if wanted > held and not dry_run:
            raise RequestError(
                f"job {job}, which this shell is in, has less than --{option} asks for",
                hint=f"--{option} {shown} or less; or unset {variable} to queue a new job",
            )
    return asked
