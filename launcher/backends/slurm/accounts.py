"""Finds out which account, partition and QOS Slurm would give a job."""

from __future__ import annotations

import re

from launcher.backends.slurm.rules import SlurmRules
from launcher.diagnostics.context import CheckContext
from launcher.hosts import Host


def enforced_limits(host: Host) -> str:
    """Returns Slurm's AccountingStorageEnforce setting, or "" if Slurm does not show it."""
    settings = host.run(["scontrol", "show", "config"]).text
    found = re.search(r"^AccountingStorageEnforce *= *(\S*)", settings, re.MULTILINE)
    return found[1] if found else ""


def account_of(context: CheckContext) -> str:
    """Returns the account that the job asks for, or "" if it uses the user's default."""
    named = context.plan.resources.account or context.host.environ.get("SBATCH_ACCOUNT")
    return named or profile_directive(context, "account")


def partition_of(context: CheckContext) -> str:
    """Returns the partition that the job asks for, or "" if it uses Slurm's default."""
    queue = context.site.queue_of(context.plan.resources.partition)
    named = profile_directive(context, "partition") or queue
    return named or context.host.environ.get("SBATCH_PARTITION", "")


def profile_directive(context: CheckContext, option: str) -> str:
    """Returns the value of an sbatch option in the profile's `directives`, or "" if it is unset."""
    directives = " ".join(context.site.rules(SlurmRules).directives)
    found = re.findall(rf"--{option}[= ](\S+)", directives)
    return str(found[-1]) if found else ""
