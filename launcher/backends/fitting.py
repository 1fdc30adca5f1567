"""Fits a request to a batch site's partitions, or says what would fit."""

from __future__ import annotations

import re

from launcher.errors import ConfigError, RequestError, suggest
from launcher.plan import Resources
from launcher.settings import Request
from launcher.sites import Partition
from launcher.units import MIB, counted, parse_size, parse_time, show_size, show_time

# These enter a directive, whose quoting differs from a shell's and from one release to the next.
_PLAIN_WORD = r"[\w.+@,:/=-]*"


def fit(request: Request) -> Resources:
    site, options = request.site, request.options
    named = options.partition or site.defaults.partition
    if not site.partitions:
        return _resources(request, named, Partition())
    if named and named not in site.partitions:
        raise RequestError(
            f"the profile of {site.name} has no partition {named!r}",
            hint=f"{suggest(named, site.partitions)}; or add it to a profile of your own",
        )

    tried = {name: _resources(request, name, part) for name, part in site.partitions.items()}
    problems = {name: _problems(tried[name], part) for name, part in site.partitions.items()}
    suitable = [n for n, part in site.partitions.items() if bool(part.gpus) == bool(options.gpus)]
    choices = [named] if named else [name for name in suitable if site.partitions[name].automatic]
    for name in choices:
        if not problems[name]:
            return tried[name]
    fixes = [f"--partition {name}" for name in suitable if not problems[name]]
    if choices:
        nearest = problems[min(choices, key=lambda name: len(problems[name]))]
        fixes.insert(0, " and ".join(fix for _, fix in nearest))
    raise RequestError(
        f"{site.name} cannot meet this request",
        detail="\n".join(f"{name} {cause}" for name in choices for cause, _ in problems[name])
        or f"it has no automatic partition {'with' if options.gpus else 'without'} GPUs",
        hint=", or ".join(fixes) or f"launcher sites {site.name}",
    )


def _resources(request: Request, name: str, partition: Partition) -> Resources:
    options, defaults = request.options, request.site.defaults
    gpus = options.gpus or 0
    usual = gpus * defaults.cpus_per_gpu if gpus else defaults.cpus
    cpus = options.cpus or min(usual, partition.cpus or usual)
    per_cpu = parse_size(str(partition.memory_per_cpu or defaults.memory_per_cpu))
    account = options.account or defaults.account
    for what, word in (("account", account), ("partition", name)):
        if not re.fullmatch(_PLAIN_WORD, word, re.ASCII):
            raise ConfigError(f"{word!r} cannot be the name of a scheduler's {what}")
    return Resources(
        nodes=options.nodes or 1,
        cpus=cpus,
        gpus=gpus,
        memory=options.memory_bytes or cpus * per_cpu,
        time=options.seconds or parse_time(str(defaults.time)),
        partition=name,
        account=account,
        gpu_model=partition.gpu_model if gpus else "",
    )


def _problems(asked: Resources, partition: Partition) -> list[tuple[str, str]]:
    """Each limit that `asked` breaks, with the options that would keep to it."""
    found = []
    if partition.gpus and not asked.gpus:
        found.append(("is for jobs with GPUs", "--gpus 1"))
    for option, noun, count, most in (
        ("cpus", "CPU", asked.cpus, partition.cpus),
        ("gpus", "GPU", asked.gpus, partition.gpus),
    ):
        if most is not None and count > most:
            more = f" --nodes {-(-count * asked.nodes // most)}" if most else ""
            more = "" if partition.max_nodes else more
            found.append((f"has {counted(most, noun)} a node", f"--{option} {most}{more}"))
    if partition.max_nodes and asked.nodes > partition.max_nodes:
        most = partition.max_nodes
        found.append((f"allows {counted(most, 'node')}", f"--nodes {most}"))
    if partition.memory and asked.memory > (size := parse_size(str(partition.memory))):
        found.append((f"has {show_size(size)} a node", f"--memory {size // MIB}M"))
    if partition.max_memory_per_cpu:
        cap = parse_size(str(partition.max_memory_per_cpu))
        if asked.memory > cap * asked.cpus:
            step = asked.gpus or 1
            enough = -(-asked.memory // (cap * step)) * step
            fits = enough <= (partition.cpus or enough)
            fix = f"--cpus {enough}" if fits else f"--memory {cap * asked.cpus // MIB}M"
            found.append((f"allows {cap // MIB}M for each CPU", fix))
    if partition.max_time and (asked.time or 0) > (time := parse_time(str(partition.max_time))):
        found.append((f"allows {show_time(time)}", f"--time {show_time(time)}"))
    return found
