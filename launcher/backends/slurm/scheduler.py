"""A cluster as one batch job on Slurm."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from launcher.backends.base import EndReason, JobState, job_script
from launcher.backends.batch.queued import await_answer, job_id, refusal, submit_once, submitted
from launcher.backends.fitting import fit
from launcher.backends.slurm.script import fan_out, header, literal_pattern
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import Host
from launcher.sites import Site
from launcher.state.folder_store import Allocation, FolderStore

QUEUED = True
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
# The states of a job that has ended.
VERDICTS: dict[str, EndReason] = {
    "COMPLETED": "",
    "FAILED": "",
    "TIMEOUT": "walltime",
    "DEADLINE": "walltime",
    "OUT_OF_MEMORY": "memory",
    "CANCELLED": "cancelled",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node-failure",
    "BOOT_FAIL": "node-failure",
}
# The job's log keeps the cause after Slurm has forgotten the job, and also that of a single step.
_LOGGED: dict[str, EndReason] = {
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
_SQUEUE = ("squeue", "--noheader", "--states=all")
_UNSURE = r"timed out|Zero Bytes|Unexpected message|Connection reset"
# sbatch lets SBATCH_* variables beat the script's own directives.
_OVERRIDES = (
    "JOB_NAME|TIMELIMIT|MEM_PER_.*|GRES|GPUS.*|CPUS_PER_GPU|TRES_PER_TASK|REQUEUE|ARRAY_INX|WAIT"
    "|OUTPUT|ERROR|CLUSTERS|EXPORT"
)
# srun and sbatch would take the variables of the caller's own job for options.
_OF_A_JOB = r"SRUN_.*|SLURM_(?!(?:CONF|CONF_SERVER|JWT|CLUSTER_NAME)$).*"
# A user's SQUEUE_PARTITION or SCANCEL_STATE would hide the job from us.
_HIDING = r"(?:SQUEUE|SCANCEL|SACCT|SINFO)_.*"


def size(request: Request, dry_run: bool) -> Resources:
    return fit(request)


def render(plan: Plan, site: Site, record: FolderStore) -> str:
    lines = header(plan, site.slurm)
    return job_script(site, record, lines, fan_out(plan, record))


def hidden_from_sbatch(asked: Resources) -> str:
    """A pattern of the variables that would change the header."""
    ours = _OVERRIDES + "|ACCOUNT" * bool(asked.account) + "|PARTITION" * bool(asked.partition)
    return f"{_OF_A_JOB}|SBATCH_(?:{ours})"


def submit(record: FolderStore) -> Allocation:
    output = literal_pattern(record.attempt.job_log)
    argv = ["sbatch", "--parsable", f"--chdir={record.folder}", f"--output={output}"]
    if earlier := record.waits_for():
        argv.append("--dependency=afterany:" + ":".join(earlier))
    if record.avoid and _could_run(
        record, [*argv, avoiding := f"--exclude={','.join(record.avoid)}"]
    ):
        argv.append(avoiding)
    done = submit_once(record, argv, without=hidden_from_sbatch(record.plan.resources))
    if done.code and not re.search(_UNSURE, done.complaint):
        raise refusal("Slurm", done)
    return submitted(record, "Slurm", _job_id(record))


def _could_run(record: FolderStore, argv: list[str]) -> bool:
    """A small partition may have no other hosts, and then a node shares one."""
    return not record.host.run([*argv, "--test-only", record.script], without=_OF_A_JOB).code


def ask(record: FolderStore) -> JobState:
    job = _job_id(record)
    state, reason = state_of(record.host, job) if job else ("", "")
    if state in _WAITING:
        meaning = _MEANINGS.get(reason)
        return JobState("queued", f"{reason} ({meaning})" if meaning else reason)
    end_reason = logged_verdict(record)
    if state and state not in VERDICTS:
        return JobState("running", state, end_reason)
    return JobState("ended", f"{state} {reason}".strip(), end_reason or VERDICTS.get(state, ""))


def cancel(record: FolderStore, force: bool = False) -> None:
    await_answer(record)
    if job := _job_id(record):
        call(record.host, "scancel", "--quiet", job)


def outside_any_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not re.fullmatch(_OF_A_JOB, name)}


def state_of(host: Host, job: str) -> tuple[str, str]:
    """A job's state and reason. Both are empty once Slurm has forgotten it."""
    try:
        answer = call(host, *_SQUEUE, f"--jobs={job}", "--format=%T|%r")
    except SchedulerError as error:
        if "Invalid job id" not in error.detail:
            raise
        answer = ""
    if not answer.strip():
        with suppress(SchedulerError):  # not every site keeps accounts
            words = call(host, "sacct", "-nXP", f"--jobs={job}", "--format=State").split()
            answer = words[0] if words and words[0] in VERDICTS else ""
    state, _, reason = answer.strip().partition("\n")[0].partition("|")
    return state, "" if reason == "None" else reason


def logged_verdict(record: FolderStore) -> EndReason:
    text = record.host.tail(record.attempt.job_log, 200)
    return next((end_reason for sign, end_reason in _LOGGED.items() if re.search(sign, text)), "")


def call(host: Host, *argv: str) -> str:
    done = host.run(argv, without=_HIDING)
    if done.code:
        raise SchedulerError(f"{argv[0]} failed", detail=done.complaint)
    return done.text


def first_node(host: Host, job: str) -> str:
    """Of a running job of any kind."""
    if state_of(host, job)[0] != "RUNNING":
        raise RequestError(f"job {job} is not running", hint="squeue --me")
    nodes = call(host, *_SQUEUE, f"--jobs={job}", "--format=%N").strip()
    return call(host, "scontrol", "show", "hostnames", nodes).split()[0]


def _job_id(record: FolderStore) -> str:
    def by_name() -> str:
        user = record.host.check_output("id -u").decode().strip()
        mine = [f"--user={user}", f"--name={record.job_plan.job_name}"]
        return call(record.host, *_SQUEUE, *mine, "--format=%i")

    return job_id(record, r"^(\d+)(?:;.*)?$", by_name)
