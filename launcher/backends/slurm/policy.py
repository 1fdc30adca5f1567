"""Checks the per-job limits that `sbatch --test-only` ignores. A job over them never starts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from launcher.backends.slurm.accounts import (
    account_of,
    enforced_limits,
    partition_of,
    profile_directive,
)
from launcher.backends.slurm.commands import Client
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.context import CheckContext
from launcher.errors import ConfigError
from launcher.hosts import Host
from launcher.util.units import counted, parse_time, show_time

# Maximums for one job, by resource: `time` in seconds, `node`, `cpu` and `gres/gpu`.
Limits = dict[str, int]
_NOUNS = {"node": "nodes", "cpu": "CPUs", "gres/gpu": "GPUs"}
# The QOS flag that exempts a job from each of a partition's own limits.
_LIFTED_BY = {"time": "PartitionTimeLimit", "node": "PartitionMaxNodes"}


def check_policy(context: CheckContext) -> Finding:
    """Compares the request with the limits of its partition, its QOS and its account."""
    asked = context.plan.resources
    amounts = {
        "time": asked.time or 0,
        "node": asked.nodes,
        "cpu": asked.nodes * asked.cpus,
        "gres/gpu": asked.nodes * asked.gpus,
    }
    partition = _partition(context.host, partition_of(context))
    if not partition:
        return Finding("skipped", "Slurm does not show a single partition for this job")
    partition_label = f"the partition {partition['PartitionName']}"
    state = partition.get("State", "UP")
    if state != "UP":
        return Finding("warning", f"{partition_label} is {state}", "another --partition, or wait")

    sources = list(_accounting_limits(context, partition))
    qos_flags = "".join(flags for _, _, flags in sources)
    partition_limits = _limits(partition.get("MaxTime", ""), f"node={partition.get('MaxNodes')}")
    in_force = [
        (partition_label, resource, limit)
        for resource, limit in partition_limits.items()
        if _LIFTED_BY[resource] not in qos_flags
    ]
    for resource in amounts:
        for label, limits, _ in sources:
            if resource in limits:
                in_force.append((label, resource, limits[resource]))
                break  # the first source that sets a limit overrides the others

    allowed = []
    for label, resource, limit in in_force:
        shown = _shown(resource, limit)
        if amounts[resource] > limit:
            less = f"--time {shown}" if resource == "time" else f"fewer {_NOUNS[resource]}"
            seen = f"{label} allows a job {shown}, not {_shown(resource, amounts[resource])}"
            return Finding("failed", seen, f"{less}, or another --partition or --account")
        allowed.append(f"{label} allows {shown}")
    return Finding("ok", "; ".join(allowed) or f"{partition_label} sets no limit for a job")


def _partition(host: Host, name: str) -> dict[str, str]:
    """Returns the settings of the named partition, or of the default one if `name` is empty."""
    lines = Client(host).call("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    known = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    key, value = ("PartitionName", name) if name else ("Default", "YES")
    return next((each for each in known if each.get(key) == value), {})


def _accounting_limits(
    context: CheckContext, partition: dict[str, str]
) -> Iterator[tuple[str, Limits, str]]:
    """Yields the label, limits and flags of each QOS and the account, highest precedence first."""
    host = context.host
    if not re.search("limits|safe", enforced_limits(host)):
        return
    user = host.user_name()
    default = _sacctmgr_rows(host, "user", user, "format=DefaultAccount")
    account = account_of(context) or "".join(row[0] for row in default)
    filters = (f"user={user}", f"account={account}")
    rows = _sacctmgr_rows(host, "assoc", *filters, "format=Partition,DefaultQOS,MaxWall,MaxTRES")
    rows = [row for name in (partition["PartitionName"], "") for row in rows if row[0] == name]
    if not rows:
        return
    _, default_qos, wall, tres = rows[0]
    job_qos = (
        context.plan.resources.qos
        or profile_directive(context, "qos")
        or host.environ.get("SBATCH_QOS")
        or default_qos
        or "normal"
    )
    qos_rows = _sacctmgr_rows(host, "qos", "format=Name,Flags,MaxWall,MaxTRES")
    known = {row[0]: row[1:] for row in qos_rows}
    names = [name for name in (partition.get("QoS"), job_qos) if name in known]
    if "OverPartQOS" in known.get(job_qos, [""])[0]:
        names.reverse()
    for name in names:
        flags, *limits = known[name]
        yield f"the QOS {name}", _limits(*limits), flags
    yield f"the account {account}", _limits(wall, tres), ""


def _sacctmgr_rows(host: Host, *words: str) -> list[list[str]]:
    result = host.run(["sacctmgr", "--noheader", "--parsable2", "show", *words], timeout=30)
    return [] if result.code else [line.split("|") for line in result.text.splitlines() if line]


def _limits(wall: str, tres: str) -> Limits:
    counts = re.findall(r"(?:^|,)(node|cpu|gres/gpu)=(\d+)(?=,|$)", tres)
    limits = {resource: int(count) for resource, count in counts}
    with suppress(ConfigError):  # empty, or UNLIMITED
        limits["time"] = parse_time(wall)
    return limits


def _shown(resource: str, amount: int) -> str:
    return show_time(amount) if resource == "time" else counted(amount, _NOUNS[resource][:-1])
