"""Fits a request to a batch site's partitions, or says what would fit."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from launcher.config.options import Options
from launcher.config.plan import Resources
from launcher.config.request import Request
from launcher.errors import ConfigError, RequestError, as_listed, suggest
from launcher.sites import Partition, Site
from launcher.sites.model import PLAIN_WORD, Size
from launcher.util.units import MIB, counted, parse_size, parse_time, show_size, show_time

Changes = dict[str, int | str]


def fit(request: Request) -> Resources:
    site, options = request.site, request.options
    named = as_listed(options.partition or site.defaults.partition, site.partitions)
    if named and site.partitions and named not in site.partitions:
        raise RequestError(
            f"the profile of {site.name} has no partition {named!r}",
            hint=f"{suggest(named, site.partitions)}; or add it to a profile of your own",
        )
    suitable = [n for n, part in site.partitions.items() if bool(part.gpus) == bool(options.gpus)]
    choices = [name for name in suitable if site.partitions[name].automatic]
    choices = [named] if named or not site.partitions else choices
    causes = []
    for name in choices:
        problems = list(_problems(site, options, name))
        if not problems:
            return _resources(site, options, name)
        causes += [f"{name or site.name} {cause}" for cause, _ in problems]

    fixes = [f"--partition {name}" for name in suitable if not any(_problems(site, options, name))]
    nearest = min(filter(None, (_changes(site, options, n) for n in choices)), key=len, default={})
    if nearest:
        fixes.insert(0, " ".join(f"--{option} {value}" for option, value in nearest.items()))
    raise RequestError(
        f"{site.name} cannot meet this request",
        detail="\n".join(causes)
        or f"it has no automatic partition {'with' if options.gpus else 'without'} GPUs",
        hint=", or ".join(fixes) or f"launcher sites {site.name}",
    )


def _resources(site: Site, options: Options, name: str) -> Resources:
    partition, defaults = site.partitions.get(name, Partition()), site.defaults
    gpus = partition.gpus if partition.whole and options.gpus is None else options.gpus or 0
    usual = gpus * defaults.cpus_per_gpu if gpus else defaults.cpus
    size = site.sizes.get(options.size or "", Size())
    usual = (partition.whole and partition.cpus) or size.cpus or usual
    cpus = options.cpus or min(usual, partition.cpus or usual)
    per_cpu = parse_size(str(partition.memory_per_cpu or defaults.memory_per_cpu))
    memory = size.memory_bytes or cpus * per_cpu
    if options.size:
        each = partition.max_memory_per_cpu and cpus * parse_size(str(partition.max_memory_per_cpu))
        whole = partition.memory and parse_size(str(partition.memory))
        memory = min(int(limit) for limit in (memory, each, whole) if limit)
    if partition.whole and partition.memory:
        memory = parse_size(str(partition.memory))
    account = options.account or defaults.account
    for what, word in (("account", account), ("partition", name)):
        if not re.fullmatch(PLAIN_WORD, word):
            raise ConfigError(f"{word!r} cannot be the name of a scheduler's {what}")
    return Resources(
        nodes=options.nodes or 1,
        cpus=cpus,
        gpus=gpus,
        memory=options.memory_bytes or memory,
        time=options.seconds or parse_time(str(defaults.time)),
        partition=name,
        account=account,
        gpu_model=partition.gpu_model if gpus else "",
        gpu_vendor=partition.gpu_vendor,
    )


def _changes(site: Site, options: Options, name: str) -> Changes:
    """Options that would fit the partition. One fix can call for another, so they are tried."""
    changes: Changes = {}
    for _ in range(12):
        problem = next(_problems(site, replace(options, **changes), name), None)
        if not problem:
            return changes
        changes |= problem[1]
    return {}


def _problems(site: Site, options: Options, name: str) -> Iterator[tuple[str, Changes]]:
    """Each limit that the request breaks, with the options that would keep to it."""
    asked, partition = _resources(site, options, name), site.partitions.get(name, Partition())
    if partition.gpus and not asked.gpus and not partition.whole:
        yield "is for jobs with GPUs", {"gpus": 1}
    for option, noun, count, most in (
        ("gpus", "GPU", asked.gpus, partition.gpus if site.partitions else None),
        ("cpus", "CPU", asked.cpus, partition.cpus),
    ):
        if most is not None and count > most:
            more = {"nodes": min(10_000, -(-count * asked.nodes // most))} if most else {}
            yield f"has {counted(most, noun)} a node", {option: most, **more}
    if partition.max_nodes and asked.nodes > partition.max_nodes:
        yield f"allows {counted(partition.max_nodes, 'node')}", {"nodes": partition.max_nodes}

    share = (asked.gpus if site.slurm.gpus == "one-per-task" else 1) or 1
    if asked.cpus % share:
        cause = f"gives each GPU an equal share of CPUs, which {asked.cpus} cannot give {share}"
        yield cause, {"cpus": asked.cpus // share * share or share}
    if partition.memory and asked.memory > (size := parse_size(str(partition.memory))):
        yield f"has {show_size(size)} a node", {"memory": f"{size // MIB}M"}
    if partition.max_memory_per_cpu:
        cap = parse_size(str(partition.max_memory_per_cpu))
        enough = -(-asked.memory // (cap * share)) * share
        if asked.memory > cap * asked.cpus:
            fits = options.memory and enough <= (partition.cpus or 10_000)
            fix: Changes = {"cpus": enough} if fits else {"memory": f"{cap * asked.cpus // MIB}M"}
            yield f"allows {cap // MIB}M for each CPU", fix
    if partition.max_time and (asked.time or 0) > (time := parse_time(str(partition.max_time))):
        yield f"allows {show_time(time)}", {"time": show_time(time)}
