"""Asks Slurm about one job, and translates its answer."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.backends.base import JobState
from launcher.backends.batch.scheduler import BatchJob
from launcher.backends.slurm.commands import SQUEUE, Client
from launcher.errors import SchedulerError
from launcher.hosts import Host
from launcher.state.model import EndReason

_WAITING_STATES = (
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
)
_FINAL_STATES: dict[str, EndReason | None] = {
    "COMPLETED": None,
    "FAILED": None,
    "TIMEOUT": "walltime",
    "DEADLINE": "walltime",
    "OUT_OF_MEMORY": "memory",
    "CANCELLED": "cancelled",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
}
# The job's log keeps the reason after Slurm has forgotten the job, and also that of a single step.
_LOGGED_REASONS: dict[str, EndReason] = {
    r"DUE TO TIME LIMIT": "walltime",
    r"DUE TO PREEMPTION": "preempted",
    r"DUE TO NODE FAILURE|Node failure on": "node-failure",
    r"oom.kill event|[Ee]xceeded (job |virtual )?memory limit|Out Of Memory": "memory",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED": "cancelled",
}
# The reasons for which a job may yet start. They are tried before those below.
_WAITS = {
    r"Priority": "other jobs are ahead",
    r"Resources": "it is next, once nodes are free",
    r"AssocMaxGRESPerJob": "often just a wait for a GPU",
    r"PartitionNodeLimit": "--nodes is outside the partition's limits",
    r"PartitionConfig": "it does not fit the partition's nodes or limits",
}
# A limit on one job, unlike one on all of a user's, does not lift when other jobs end.
_NEVER = {
    r"PartitionTimeLimit": "--time is over the partition's limit",
    r"AssocMaxWallDurationPerJobLimit": "--time is over your account's limit",
    r"QOSMaxWallDurationPerJobLimit": "--time is over the limit of its QOS",
    r"(Assoc|QOS)MaxMem(ory)?Per(Job|Node)": "--memory is over the limit for one job",
    r"(Assoc|QOS)Max\w+Per(Job|Node)(Limit)?": "it asks for more than one job may have",
    r"QOSMinGRES": "its QOS needs more --gpus",
    r"QOSMin\w+": "it asks for less than its QOS requires",
    r"DependencyNeverSatisfied": "a job that it waits for has ended in another way",
}
# Slurm can also give these while nodes or its database are down, so such a job stays queued.
_BLOCKED = r"Partition(NodeLimit|Config)|Invalid(Account|QOS)"


def poll(job: BatchJob, job_id: str) -> JobState:
    client = Client(job.host, job.plan.scheduler, times_in_seconds=True)
    state, reason, placement, name = _look_up(client, job_id, job.plan.job_name)
    nodes, _, start = placement.partition("@")
    is_ours = name == job.plan.job_name
    if is_ours and state in _WAITING_STATES:
        return replace(waiting_for(reason), expected_start=int(start) if start.isdigit() else None)
    end_reason = logged_end_reason(job.host, job.log)
    if not is_ours:
        return JobState("ended", end_reason=end_reason, found="another" if state else "none")
    # A job whose node fails is signalled like any other, so its log may only say "cancelled".
    if end_reason in (None, "cancelled"):
        end_reason = _FINAL_STATES.get(state) or end_reason
    failed_node = _failed_node(client, job, nodes) if end_reason == "node-failure" else ""
    if end_reason == "memory":
        logged = re.search(r"(\S+): tasks? \S+: Out Of Memory", job.host.tail(job.log, 200))
        failed_node = logged[1] if logged else ""
    if state not in _FINAL_STATES:
        return JobState("running", state, end_reason, failed_node=failed_node)
    return JobState("ended", f"{state} {reason}".strip(), end_reason, failed_node=failed_node)


def waiting_for(reason: str) -> JobState:
    """The state of a job that is pending for this reason of Slurm's."""
    blocked = bool(re.fullmatch(_BLOCKED, reason))
    for pattern, meaning in _WAITS.items():
        if re.fullmatch(pattern, reason):
            return JobState("queued", f"{reason} ({meaning})", blocked=blocked)
    for pattern, meaning in _NEVER.items():
        if re.fullmatch(pattern, reason):
            return JobState("queued", f"{reason} ({meaning})", unschedulable=True)
    return JobState("queued", reason, blocked=blocked)


def logged_end_reason(host: Host, log: Path) -> EndReason | None:
    text = host.tail(log, 200)
    return next((why for sign, why in _LOGGED_REASONS.items() if re.search(sign, text)), None)


def _look_up(client: Client, job_id: str, job_name: str) -> tuple[str, str, str, str]:
    """A job's state, reason, NODES@START and name. All are empty if Slurm knows no such job."""
    if not job_id:
        return "", "", "", ""
    answer = client.call_about_job(*SQUEUE, f"--jobs={job_id}", "--format=%T|%r|%N@%S|%j")
    match = re.match(r"(\w+)\|(.*?)\|(.*?)\|(.*)", answer.strip())
    if match:
        return match[1], "" if match[2] == "None" else match[2], match[3], match[4]
    if answer.strip():
        raise SchedulerError("squeue's answer cannot be read", detail=answer)
    with suppress(SchedulerError):  # not every site keeps accounts
        wanted = [f"--jobs={job_id}", f"--name={job_name}"]
        words = client.call("sacct", "-nXP", *wanted, "--format=State").split()
        if words and words[0] in _FINAL_STATES:
            return words[0], "", "", job_name
    return "", "", "", ""


def _failed_node(client: Client, job: BatchJob, nodes: str) -> str:
    """The job's node that Slurm has marked down. Its logs name only the node that wrote them."""
    # While a job is completing, squeue leaves out the nodes that it has already left.
    started = job.host.shell('cat "$1"/nodes/*/name', job.folder).text.split()
    candidates = ",".join(filter(None, [nodes, *started]))
    if candidates:
        with suppress(SchedulerError):
            wanted = [f"--nodes={candidates}", "--states=down"]
            down = client.call("sinfo", "--noheader", "--Node", *wanted, "--format=%N").split()
            if down:
                return down[0]
    logged = re.search(r"Node failure on (\S+)", job.host.tail(job.log, 200))
    return logged[1] if logged else ""
