"""Reads a Slurm cluster's partitions and nodes from scontrol."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

from launcher.backends.slurm.commands import Client
from launcher.sites.detected import DetectedNode, DetectedPartition, DetectedSite
from launcher.util.units import MIB, parse_time

Fields = dict[str, str]
_ADVICE = """\
# Slurm does not show the rules of a submit filter. If `doctor` says that it refuses --mem or
# --gres, remove the # from [slurm] and from the line that you need.
# [slurm]
# memory = "per-cpu"
# gpus = "one-per-task"
"""


def detect(client: Client) -> DetectedSite:
    config = dict(re.findall(r"(?m)^(\w+) += (\S+)", client.call("scontrol", "show", "config")))
    groups = client.host.run(["id", "-Gn"]).text.split()
    nodes = defaultdict(list)
    for fields in _show(client, "node"):
        if _number(fields, "CPUTot") and not fields.get("State", "").startswith("FUTURE"):
            for name in fields.get("Partitions", "").split(","):
                nodes[name].append(_node(fields))
    partitions = [
        _partition(fields, nodes[fields["PartitionName"]], config, groups)
        for fields in _show(client, "partition")
    ]
    description = f"The Slurm cluster {config.get('ClusterName', '')}".strip()
    return DetectedSite("slurm", description, partitions, _ADVICE)


def _show(client: Client, what: str) -> list[Fields]:
    """Returns the KEY=VALUE pairs of each line. Free text comes last, so the first pair counts."""
    lines = client.call("scontrol", "--oneliner", "show", what).splitlines()
    records = (line for line in lines if line.startswith(f"{what.title()}Name="))
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in records]


def _number(fields: Fields, key: str) -> int:
    """Returns 0 for a value that is missing or UNLIMITED."""
    value = fields.get(key, "")
    return int(value) if value.isdecimal() else 0


def _node(fields: Fields) -> DetectedNode:
    # The parentheses name the sockets, as in gpu:a100:4(S:0,1).
    resources = re.sub(r"\(.*?\)", "", fields.get("Gres", "")).split(",")
    matches = (re.fullmatch(r"gpu(?::([\w.+-]+))?:(\d+)", each, re.ASCII) for each in resources)
    gpus = [match for match in matches if match]
    return DetectedNode(
        cpus=_number(fields, "CPUEfctv") or _number(fields, "CPUTot"),  # less the system's cores
        memory=(_number(fields, "RealMemory") - _number(fields, "MemSpecLimit")) * MIB,
        gpus=sum(int(match[2]) for match in gpus),
        gpu_types=tuple(sorted({match[1] for match in gpus if match[1]})),
    )


def _partition(
    fields: Fields, nodes: list[DetectedNode], config: Fields, groups: list[str]
) -> DetectedPartition:
    limits = (
        fields if _number(fields, "MaxMemPerCPU") or _number(fields, "MaxMemPerNode") else config
    )
    most_cpus = _number(fields, "MaxCPUsPerNode")
    most_memory = _number(limits, "MaxMemPerNode") * MIB
    # A node whose RealMemory was never set has 1M, which says nothing.
    nodes = [replace(node, memory=node.memory if node.memory > MIB else 0) for node in nodes]
    nodes = [
        replace(
            node,
            cpus=min(node.cpus, most_cpus or node.cpus),
            memory=min(node.memory, most_memory or node.memory),
        )
        for node in nodes
    ]
    max_time = fields.get("MaxTime", "")
    is_exclusive = fields.get("OverSubscribe") == "EXCLUSIVE" or fields.get("Exclusive") == "NODE"
    return DetectedPartition(
        name=fields["PartitionName"],
        nodes=nodes,
        is_default=fields.get("Default") == "YES",
        restriction=_restriction(fields, groups),
        whole=is_exclusive or config.get("SelectType") == "select/linear",
        max_seconds=parse_time(max_time) if re.match("[0:-]*[1-9]", max_time) else 0,
        max_nodes=_number(fields, "MaxNodes"),
        max_bytes_per_cpu=_number(limits, "MaxMemPerCPU") * MIB,
    )


def _restriction(fields: Fields, groups: list[str]) -> str:
    if fields.get("State", "UP") != "UP":
        return f"was {fields['State']} when this was written"
    allowed = fields.get("AllowGroups", "ALL")
    if fields.get("RootOnly") == "YES" or {"ALL", *groups}.isdisjoint(allowed.split(",")):
        return "is for other users"
    for key, flag in (("AllowAccounts", "--account"), ("AllowQos", "--qos")):
        if fields.get(key, "ALL") != "ALL":
            return f"needs one of these as {flag}: {fields[key].replace(',', ', ')}"
    if fields.get("ReqResv") == "YES":
        return "needs a --reservation"
    if _number(fields, "MinNodes") > 1:
        return f"needs at least {fields['MinNodes']} nodes"
    if re.search("CANCEL|REQUEUE|SUSPEND", fields.get("PreemptMode", "")):
        return "lets other jobs preempt yours"
    return ""
