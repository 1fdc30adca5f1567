"""The limits for one job that `sbatch --test-only` passes over. A job beyond them never starts."""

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
from launcher.backends.slurm.commands import call
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.context import CheckContext
from launcher.errors import ConfigError
from launcher.hosts import Host
from launcher.util.units import counted, parse_time, show_time

Limits = dict[str, int]
_NOUNS = {"node": "nodes", "cpu": "CPUs", "gres/gpu": "GPUs"}
_LIFTED_BY = {"time": "PartitionTimeLimit", "node": "PartitionMaxNodes"}


def check_policy(context: CheckContext) -> Finding:
    asked = context.plan.resources
    amounts = {"time": asked.time or 0, "node": asked.nodes}
    amounts |= {"cpu": asked.nodes * asked.cpus, "gres/gpu": asked.nodes * asked.gpus}
    if not (partition := _partition(context.host, partition_of(context))):
        return Finding("skipped", "Slurm shows no one partition for this job")
    owner = f"the partition {partition['PartitionName']}"
    if (state := partition.get("State", "UP")) != "UP":
        return Finding("warning", f"{owner} is {state}", "another --partition, or wait")

    holders = list(_holders(context, partition))
    flags = "".join(each for _, _, each in holders)
    own = _limits(partition.get("MaxTime", ""), f"node={partition.get('MaxNodes')}")
    binding = [(owner, what, most) for what, most in own.items() if _LIFTED_BY[what] not in flags]
    for what in amounts:  # the first to set a limit overrides the others
        binding += [(who, what, limits[what]) for who, limits, _ in holders if what in limits][:1]
    for who, what, most in binding:
        if amounts[what] > most:
            less = f"--time {show_time(most)}" if what == "time" else f"fewer {_NOUNS[what]}"
            seen = f"{who} allows a job {_shown(what, most)}, not {_shown(what, amounts[what])}"
            return Finding("failed", seen, f"{less}, or another --partition or --account")
    allowed = [f"{who} allows {_shown(what, most)}" for who, what, most in binding]
    return Finding("ok", "; ".join(allowed) or f"{owner} sets no limit for a job")


def _partition(host: Host, name: str) -> dict[str, str]:
    lines = call(host, "scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    known = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    key, value = ("PartitionName", name) if name else ("Default", "YES")
    return next((each for each in known if each.get(key) == value), {})


def _holders(context: CheckContext, partition: dict[str, str]) -> Iterator[tuple[str, Limits, str]]:
    """Each QOS with its flags, and then the account, in the order in which Slurm heeds them."""
    host = context.host
    if not re.search("limits|safe", enforced_limits(host)):
        return
    user = host.user_name()
    default = _rows(host, "user", user, "format=DefaultAccount")
    account = account_of(context) or "".join(row[0] for row in default)
    which = (f"user={user}", f"account={account}")
    rows = _rows(host, "assoc", *which, "format=Partition,DefaultQOS,MaxWall,MaxTRES")
    rows = [row for name in (partition["PartitionName"], "") for row in rows if row[0] == name]
    if not rows:
        return
    _, usual, wall, tres = rows[0]
    of_job = (
        profile_directive(context, "qos") or host.environ.get("SBATCH_QOS") or usual or "normal"
    )
    known = {row[0]: row[1:] for row in _rows(host, "qos", "format=Name,Flags,MaxWall,MaxTRES")}
    names = [name for name in (partition.get("QoS"), of_job) if name in known]
    if "OverPartQOS" in known.get(of_job, [""])[0]:
        names.reverse()
    for name in names:
        flags, *limits = known[name]
        yield f"the QOS {name}", _limits(*limits), flags
    yield f"the account {account}", _limits(wall, tres), ""


def _rows(host: Host, *words: str) -> list[list[str]]:
    done = host.run(["sacctmgr", "--noheader", "--parsable2", "show", *words], timeout=30)
    return [] if done.code else [line.split("|") for line in done.text.splitlines() if line]


def _limits(wall: str, tres: str) -> Limits:
    counts = re.findall(r"(?:^|,)(node|cpu|gres/gpu)=(\d+)(?=,|$)", tres)
    limits = {what: int(count) for what, count in counts}
    with suppress(ConfigError):  # empty, or UNLIMITED
        limits["time"] = parse_time(wall)
    return limits


def _shown(what: str, amount: int) -> str:
    return show_time(amount) if what == "time" else counted(amount, _NOUNS[what][:-1])
