"""Reads a PBS server's queues and nodes from qstat and pbsnodes."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import replace
from typing import Any

from launcher.errors import SchedulerError
from launcher.hosts import Host
from launcher.sites.detected import DetectedNode, DetectedPartition, DetectedSite
from launcher.util.units import parse_size, parse_time

Attributes = dict[str, Any]
_ADVICE = """\
# PBS does not show the rules of its hooks. If your site wants a type of node in each chunk, add a
# line such as this to a partition below:
# select = "node_type=rome"
"""


def detect(host: Host) -> DetectedSite:
    server = _output(host, "qstat", "-Bf")
    default = re.search(r"default_queue = (\S+)", server)
    nodes = _listing(host, "nodes", "pbsnodes", "-a").values()
    partitions = []
    for name, queue in _listing(host, "Queue", "qstat", "-Q", "-f").items():
        # A queue that has nodes of its own runs on no others.
        own = [node for node in nodes if node.get("queue") == name]
        shared = [node for node in nodes if not node.get("queue") and _suits(node, queue)]
        if not _is_true(queue, "from_route_only"):
            is_default = bool(default and default[1] == name)
            partitions.append(_partition(name, queue, own or shared, is_default))
    name = server.partition("\n")[0].removeprefix("Server: ")
    return DetectedSite("pbs", f"The PBS server {name}", partitions, _ADVICE)


def _output(host: Host, *argv: str) -> str:
    result = host.run(argv)
    if result.code:
        raise SchedulerError(f"{argv[0]} failed", detail=result.error_text)
    return result.text


def _listing(host: Host, key: str, *argv: str) -> dict[str, Attributes]:
    text = _output(host, *argv, "-F", "json")
    try:
        found: dict[str, Attributes] = json.loads(text, strict=False).get(key, {})
    except ValueError as error:
        raise SchedulerError(f"the answer of {argv[0]} cannot be read", detail=str(error)) from None
    return found


def _is_true(attributes: Attributes, key: str) -> bool:
    return str(attributes.get(key)) == "True"


def _suits(node: Attributes, queue: Attributes) -> bool:
    """A queue can tie itself to nodes with a text in each chunk, as `default_chunk.Qlist` does."""
    available = node.get("resources_available", {})
    return all(
        wanted in str(available.get(resource, "")).split(",")
        for resource, wanted in queue.get("default_chunk", {}).items()
        if re.fullmatch(r"(?!True|False)[A-Za-z_].*", str(wanted))
    )


def _node(attributes: Attributes) -> DetectedNode:
    available = attributes.get("resources_available", {})
    memory = str(available.get("mem", ""))
    return DetectedNode(
        cpus=int(available.get("ncpus", 0)),
        memory=parse_size(memory) if re.fullmatch(r"[1-9]\d*[a-zA-Z]+", memory) else 0,
        gpus=int(available.get("ngpus", 0)),
    )


def _partition(
    name: str, queue: Attributes, nodes: list[Attributes], is_default: bool
) -> DetectedPartition:
    limits = queue.get("resources_max", {})
    walltime = str(limits.get("walltime", ""))
    least = {key: value for key, value in queue.get("resources_min", {}).items() if value}
    most_gpus = int(limits.get("ngpus", sys.maxsize))
    found = [node for node in map(_node, nodes) if node.gpus >= int(least.get("ngpus", 0))]
    restriction = ""
    if not (_is_true(queue, "enabled") and _is_true(queue, "started")):
        restriction = "was closed when this was written"
    elif _is_true(queue, "acl_user_enable") or _is_true(queue, "acl_group_enable"):
        restriction = "is open only to some users"
    elif any(str(value) != "1" for value in least.values()):
        restriction = "takes no job below a certain size"
    return DetectedPartition(
        name=name,
        nodes=[replace(node, gpus=min(node.gpus, most_gpus)) for node in found if node.cpus],
        is_default=is_default,
        restriction=restriction,
        max_seconds=parse_time(walltime) if re.match("[0:]*[1-9]", walltime) else 0,
        max_nodes=int(limits.get("nodect", 0)),
    )
