"""A cluster as one batch job on Slurm."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress

from launcher import tools
from launcher.backends import slurm_script
from launcher.backends.base import Job, Verdict, job_script
from launcher.backends.fitting import fit
from launcher.errors import RequestError, SchedulerError
from launcher.node.attempt import tail
from launcher.plan import Plan, Resources
from launcher.record import Allocation, Record
from launcher.settings import Request
from launcher.sites import Site

QUEUED = True
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_VERDICTS: dict[str, Verdict] = {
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
_LOGGED: dict[str, Verdict] = {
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
_UNSURE = r"timed out|Zero Bytes|Unexpected message|Connection reset"
# sbatch lets SBATCH_* variables beat the script's own directives.
_OVERRIDES = (
    "JOB_NAME|TIMELIMIT|MEM_PER_.*|GRES|GPUS.*|CPUS_PER_GPU|TRES_PER_TASK|REQUEUE|ARRAY_INX|WAIT"
    "|OUTPUT|ERROR|CLUSTERS|EXPORT"
)


def size(request: Request, dry_run: bool) -> Resources:
    asked = fit(request)
    if not dry_run and not shutil.which("sbatch"):
        raise RequestError(
            f"{request.site.name} runs Slurm, and this machine has no sbatch",
            hint="run launcher on the site's login node",
        )
    return asked


def render(plan: Plan, site: Site, record: Record) -> str:
    header = slurm_script.header(plan, site.slurm)
    return job_script(site, record, header, slurm_script.fan_out(plan, record))


def submit(record: Record) -> Allocation:
    asked = record.plan.resources
    ours = _OVERRIDES + "|ACCOUNT" * bool(asked.account) + "|PARTITION" * bool(asked.partition)
    env = {k: v for k, v in outside_any_job().items() if not re.fullmatch(f"SBATCH_({ours})", k)}
    output = slurm_script.literal_pattern(record.attempt.job_log)
    place = [f"--chdir={record.folder}", f"--output={output}"]
    try:
        answer = call("sbatch", "--parsable", *place, str(record.script), env=env)
    except SchedulerError as error:
        if not re.search(_UNSURE, error.detail):
            hint = "--dry-run shows the header that was sent"
            raise RequestError("Slurm refused the job", detail=error.detail, hint=hint) from None
        answer = ""
    ids = re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)
    # Without a clear answer the job may exist all the same. Its name is unique, so look.
    if job := ids[-1] if ids else _find_by_name(record):
        return Allocation(job)
    raise SchedulerError(
        "Slurm did not say whether it took the job",
        hint=f"launcher status {record.plan.name}, in a minute",
    )


def ask(record: Record) -> Job:
    job = _job_id(record)
    state, reason = state_of(job) if job else ("", "")
    if state in _WAITING:
        meaning = _MEANINGS.get(reason)
        return Job("queued", f"{reason} ({meaning})" if meaning else reason)
    verdict = logged_verdict(record)
    if state and state not in _VERDICTS:
        return Job("running", state, verdict)
    return Job("ended", f"{state} {reason}".strip(), verdict or _VERDICTS.get(state, ""))


def cancel(record: Record) -> None:
    if job := _job_id(record):
        call("scancel", "--quiet", job)


def outside_any_job() -> dict[str, str]:
    """Our variables, less those of the caller's own job, which srun would take for options."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTER_NAME")
    return {
        k: v for k, v in os.environ.items() if k in kept or not k.startswith(("SLURM_", "SRUN_"))
    }


def state_of(job: str) -> tuple[str, str]:
    """A job's state and reason. Both are empty once Slurm has forgotten it."""
    try:
        answer = call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r")
    except SchedulerError as error:
        if "Invalid job id" not in error.detail:
            raise
        answer = ""
    if not answer.strip():
        with suppress(SchedulerError):  # not every site keeps accounts
            words = call("sacct", "-nXP", f"--jobs={job}", "--format=State").split()
            answer = words[0] if words and words[0] in _VERDICTS else ""
    state, _, reason = answer.strip().partition("\n")[0].partition("|")
    return state, "" if reason == "None" else reason


def logged_verdict(record: Record) -> Verdict:
    text = tail(record.attempt.job_log, 200)
    return next((verdict for sign, verdict in _LOGGED.items() if re.search(sign, text)), "")


def call(*argv: str, env: Mapping[str, str] | None = None) -> str:
    # A user's SQUEUE_PARTITION or SCANCEL_STATE would hide the job from us.
    hiding = ("SQUEUE_", "SCANCEL_", "SACCT_")
    env = {k: v for k, v in (env or os.environ).items() if not k.startswith(hiding)}
    failure = f"{argv[0]} failed"
    return tools.run(argv, error=SchedulerError, failure=failure, env=env, timeout=120).stdout


def _job_id(record: Record) -> str:
    if allocation := record.allocation():
        return allocation.job
    if job := _find_by_name(record):
        record.save_allocation(Allocation(job))
    return job


def _find_by_name(record: Record) -> str:
    mine = [f"--user={os.getuid()}", f"--name={record.plan.job_name}"]
    return call("squeue", "--noheader", "--states=all", *mine, "--format=%i").strip()
