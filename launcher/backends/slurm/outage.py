"""Tells a request that no node fits from one whose nodes are out of service for now.

`sbatch --test-only` refuses both in the same words, and Slurm would queue the second.
"""

from __future__ import annotations

import re

from launcher.backends.slurm.commands import call
from launcher.config.plan import Resources
from launcher.hosts import Host
from launcher.util.units import MIB

# `*` is a node that does not answer, and `$` one that is reserved for maintenance.
_IN_SERVICE = r"(idle|allocated|mixed|completing|planned)[^*$]*"


def outage(host: Host, partition: str, asked: Resources) -> str:
    """Empty unless the request would fit with all of the partition's nodes in service."""
    listed = call(host, "sinfo", "--all", "--noheader", "--exact", "-o%P|%D|%c|%m|%G|%T")
    fitting, states = 0, dict[str, int]()
    for name, count, cpus, memory, gres, state in re.findall(
        r"^(.*)\|(\d+)\|(\d+)\|(\d+)\|(.*)\|(.*)$", listed, re.M
    ):
        is_ours = name.removesuffix("*") == partition if partition else name.endswith("*")
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?![\w.])", gres)))
        enough = int(cpus) >= asked.cpus and int(memory) * MIB >= asked.memory
        if is_ours and enough and gpus >= asked.gpus:
            fitting += int(count)
            if not re.fullmatch(_IN_SERVICE, state):
                states[state] = states.get(state, 0) + int(count)
    working = fitting - sum(states.values())
    if not working < asked.nodes <= fitting:
        return ""
    others = ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
    return f"of the nodes that fit, {working} of {fitting} can be used now ({others})"
