"""Calls Slurm's commands, and reads their answers."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from launcher.backends.base import JobState
from launcher.config.plan import Resources
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import Host
from launcher.state.model import EndReason

SQUEUE = ("squeue", "--noheader", "--states=all")
# srun and sbatch would take the variables of the caller's own job for options.
JOB_VARIABLES = r"SRUN_.*|SLURM_(?!(?:CONF|CONF_SERVER|JWT|CLUSTER_NAME)$).*"
# A user's SQUEUE_PARTITION or SCANCEL_STATE would hide the job from us.
_FILTER_VARIABLES = r"(?:SQUEUE|SCANCEL|SACCT|SINFO)_.*"
# sbatch lets these SBATCH_* variables override the script's own directives.
_OVERRIDES = (
    "JOB_NAME|TIMELIMIT|MEM_PER_.*|GRES|GPUS.*|CPUS_PER_GPU|TRES_PER_TASK|REQUEUE|ARRAY_INX|WAIT"
    "|OUTPUT|ERROR|CLUSTERS|EXPORT"
)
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
_MEANINGS = {
    "Priority": "other jobs are ahead",
    "Resources": "it is next, once nodes are free",
    "AssocMaxGRESPerJob": "often just a wait for a GPU",
    "PartitionTimeLimit": "it will never start: --time is over the partition's limit",
    "PartitionNodeLimit": "--nodes is outside the partition's limits",
    "PartitionConfig": "it will never start: the partition has no such nodes",
}
_UNSCHEDULABLE = r"PartitionTimeLimit|\w+Max(Cpu|Node)PerJobLimit"
# Slurm can also give these while nodes or its database are down, so such a job stays queued.
_BLOCKED = r"Partition(NodeLimit|Config)|Invalid(Account|QOS)"


def call(host: Host, *argv: str) -> str:
    """Runs one of Slurm's commands and returns its output. Raises SchedulerError if it fails."""
    result = host.run(argv, without=_FILTER_VARIABLES)
    if result.code:
        raise SchedulerError(f"{argv[0]} failed", detail=result.error_text)
    return result.text


def call_about_job(host: Host, *argv: str) -> str:
    """Like `call`, but the output is empty if Slurm has forgotten the job."""
    try:
        return call(host, *argv)
    except SchedulerError as error:
        if "Invalid job id" not in error.detail:
            raise
        return ""


def hidden_from_sbatch(asked: Resources) -> str:
    """A pattern for the environment variables that would change the header."""
    names = [_OVERRIDES]
    if asked.account:
        names.append("ACCOUNT")
    if asked.partition:
        names.append("PARTITION")
    return f"{JOB_VARIABLES}|SBATCH_(?:{'|'.join(names)})"


def state_of(host: Host, job_id: str) -> tuple[str, str]:
    """A job's state and reason, in Slurm's words. Both are empty once it has forgotten the job."""
    answer = call_about_job(host, *SQUEUE, f"--jobs={job_id}", "--format=%T|%r")
    if not answer.strip():
        with suppress(SchedulerError):  # not every site keeps accounts
            words = call(host, "sacct", "-nXP", f"--jobs={job_id}", "--format=State").split()
            answer = words[0] if words and words[0] in _FINAL_STATES else ""
    state, _, reason = answer.strip().partition("\n")[0].partition("|")
    return state, "" if reason == "None" else reason


def poll(host: Host, job_id: str, log: Path) -> JobState:
    state, reason = state_of(host, job_id) if job_id else ("", "")
    if state in _WAITING_STATES:
        meaning = _MEANINGS.get(reason)
        return JobState(
            "queued",
            f"{reason} ({meaning})" if meaning else reason,
            unschedulable=bool(re.fullmatch(_UNSCHEDULABLE, reason)),
            blocked=bool(re.fullmatch(_BLOCKED, reason)),
        )
    end_reason = logged_end_reason(host, log)
    if state and state not in _FINAL_STATES:
        return JobState("running", state, end_reason)
    return JobState("ended", f"{state} {reason}".strip(), end_reason or _FINAL_STATES.get(state))


def logged_end_reason(host: Host, log: Path) -> EndReason | None:
    text = host.tail(log, 200)
    return next((why for sign, why in _LOGGED_REASONS.items() if re.search(sign, text)), None)


def first_node(host: Host, job_id: str) -> str:
    """The first node of any running job."""
    if state_of(host, job_id)[0] != "RUNNING":
        raise RequestError(f"job {job_id} is not running", hint="squeue --me")
    nodes = call(host, *SQUEUE, f"--jobs={job_id}", "--format=%N").strip()
    return call(host, "scontrol", "show", "hostnames", nodes).split()[0]
