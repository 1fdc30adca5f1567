"""Calls Slurm's commands on one cluster."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.backends.slurm.variables import FILTER_VARIABLES
from launcher.errors import ConfigError, RequestError, SchedulerError
from launcher.hosts import Host

# Without --all, it leaves out the jobs of a hidden partition.
SQUEUE = ("squeue", "--all", "--noheader", "--states=all")
_CLUSTERS_OPTION = "--clusters="


@dataclass(frozen=True)
class Client:
    """Slurm's commands on `host`, sent to the cluster that `identify` has named."""

    host: Host
    identity: str = ""
    times_in_seconds: bool = False  # since 1970; otherwise they are in the site's own time zone

    @property
    def options(self) -> list[str]:
        """The option that chooses the cluster, unless it is the host's own."""
        return [self.identity] if self.identity.startswith(_CLUSTERS_OPTION) else []

    def call(self, program: str, *arguments: str) -> str:
        """Returns a command's output. Raises SchedulerError if it fails."""
        setting = ["env", "SLURM_TIME_FORMAT=%s"] if self.times_in_seconds else []
        argv = [*setting, program, *self.options, *arguments]
        result = self.host.run(argv, without=FILTER_VARIABLES)
        if result.code:
            raise SchedulerError(f"{program} failed", detail=result.error_text)
        return re.sub(r"^CLUSTER: .*\n", "", result.text, flags=re.MULTILINE)

    def call_about_job(self, *argv: str) -> str:
        """Like `call`, but the output is empty if Slurm has forgotten the job."""
        try:
            return self.call(*argv)
        except SchedulerError as error:
            if "Invalid job id" not in error.detail:
                raise
            return ""

    def first_node(self, job_id: str) -> str:
        """The first node of any running job."""
        answer = self.call_about_job(*SQUEUE, f"--jobs={job_id}", "--format=%T %N")
        state, _, nodes = answer.partition("\n")[0].partition(" ")
        if state != "RUNNING":
            raise RequestError(f"job {job_id} is not running", hint="squeue --me")
        return self.call("scontrol", "show", "hostnames", nodes).split()[0]


def identify(host: Host, directives: Sequence[str]) -> str:
    """Names the cluster that would take a job with these directives."""
    chosen = cluster_chosen_by(directives)
    if chosen:
        return _CLUSTERS_OPTION + chosen
    # Many clusters keep Slurm's default name, so the controller's host is a part of the answer.
    config = Client(host).call("scontrol", "show", "config")
    name = re.search(r"^ClusterName *= (\S+)", config, re.MULTILINE)
    controller = re.search(r"^SlurmctldHost\[0\] *= ([^\s(]+)", config, re.MULTILINE)
    return f"{name[1]} at {controller[1]}" if name and controller else ""


def cluster_chosen_by(directives: Sequence[str]) -> str:
    """The cluster that the last --clusters or -M names, or an empty string."""
    pattern = r"""(?:^|\s)(?:--clusters?[=\s]|-M)\s*["']?([^\s"']+)"""
    names: list[str] = re.findall(pattern, " ".join(directives))
    if names and ("," in names[-1] or names[-1] == "all"):
        raise ConfigError(
            f"--clusters={names[-1]} could put a cluster's jobs on different Slurm clusters",
            hint="name one in the site profile",
        )
    return names[-1] if names else ""
