"""Finds out which account, partition and QOS Slurm would give a job."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from launcher.backends.slurm.rules import SlurmRules
from launcher.config.plan import Resources
from launcher.hosts import Host
from launcher.sites import Site


@dataclass(frozen=True)
class Asking:
    """What one job asks for. A name is empty where the job takes Slurm's default."""

    host: Host
    site: Site
    resources: Resources

    @property
    def account(self) -> str:
        named = self.resources.account or self.host.environ.get("SBATCH_ACCOUNT")
        return named or self._in_profile("account")

    @property
    def partition(self) -> str:
        named = self._in_profile("partition") or self.site.queue_of(self.resources.partition)
        return named or self.host.environ.get("SBATCH_PARTITION", "")

    @property
    def qos(self) -> str:
        named = self.resources.qos or self._in_profile("qos")
        return named or self.host.environ.get("SBATCH_QOS", "")

    def _in_profile(self, option: str) -> str:
        directives = " ".join(self.site.rules(SlurmRules).directives)
        found = re.findall(rf"--{option}[= ](\S+)", directives)
        return str(found[-1]) if found else ""


class Association(NamedTuple):
    """The user's place in one account. Its limits are as sacctmgr prints them."""

    account: str
    default_qos: str
    max_wall: str
    max_tres: str
    max_jobs: str


def association(host: Host, account: str = "", partition: str = "") -> Association | None:
    """Returns the one that a job would run under, or None if Slurm keeps no accounts."""
    user = host.user_name()
    if not account:
        defaults = sacctmgr_rows(host, "user", user, "format=DefaultAccount")
        account = defaults[0][0] if defaults else ""
    fields = "format=Partition,DefaultQOS,QOS,MaxWall,MaxTRES,MaxJobs"
    rows = sacctmgr_rows(host, "assoc", f"user={user}", f"account={account}", fields)
    rows = [row for name in (partition, "") for row in rows if row[0] == name]
    if not rows:
        return None
    _, default_qos, allowed, *limits = rows[0]
    only_qos = "" if "," in allowed else allowed
    return Association(account, default_qos or only_qos or "normal", *limits)


def enforced_limits(host: Host) -> str:
    """Returns Slurm's AccountingStorageEnforce setting, or "" if Slurm does not show it."""
    settings = host.run(["scontrol", "show", "config"]).text
    found = re.search(r"^AccountingStorageEnforce *= *(\S*)", settings, re.MULTILINE)
    return found[1] if found else ""


def sacctmgr_rows(host: Host, *words: str) -> list[list[str]]:
    result = host.run(["sacctmgr", "--noheader", "--parsable2", "show", *words], timeout=30)
    return [] if result.code else [line.split("|") for line in result.text.splitlines() if line]
