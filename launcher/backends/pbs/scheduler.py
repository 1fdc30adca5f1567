"""A cluster as one batch job on PBS Professional or OpenPBS."""

from __future__ import annotations

import re
import shlex
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.backends.base import EndReason, JobState, job_script
from launcher.backends.batch.queued import await_answer, job_id, refusal, submit_once, submitted
from launcher.backends.fitting import fit
from launcher.backends.pbs import qstat
from launcher.backends.pbs.script import fan_out, header
from launcher.config.plan import Plan, Resources
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import Host
from launcher.sites import Site
from launcher.state.folder_store import Allocation, FolderStore

QUEUED = True
_FIRST_WORD_SECONDS = 4
_UNSURE = r"timed out|End of File|Connection reset|Communication failure"
_EXITING = 168
# Without job history, what PBS itself wrote to the job's stderr is all that tells the cause.
_LOGGED: dict[str, EndReason] = {
    r"job killed: walltime": "walltime",
    r"job killed: .*mem\b|Cgroup mem\w* limit exceeded": "memory",
    r"job killed: node \d+ .*requested job die": "node-failure",
}


def size(request: Request, dry_run: bool) -> Resources:
    return fit(request)


def render(plan: Plan, site: Site, record: FolderStore) -> str:
    saved = shlex.quote(str(record.variables))
    opening = [
        "",
        # PBS hands over a job's output only after its end.
        f"exec >>{shlex.quote(str(record.attempt.job_log))} 2>&1",
        "unset OMP_NUM_THREADS",
        f"source {saved}; rm -f {saved}",
        f"export PBS_O_WORKDIR={shlex.quote(plan.workdir)}",
    ]
    lines = header(plan, site) + opening
    return job_script(site, record, lines, fan_out(plan, record))


def submit(record: FolderStore) -> Allocation:
    # Neither -v nor -V carries every value intact.
    script = 'mkdir -p "${2%/*}"; bash "$1/variables.sh" "$2"'
    record.host.check_output(script, record.runtime, record.variables)
    # Without -f, qsub leaves a daemon behind. It also fails on a TMPDIR that it cannot use.
    argv = ["bash", "-c", 'cd "$0" && exec "$@"', str(record.submission)]
    argv += ["qsub", "-f", "-o", _own_output(record).name]
    if earlier := record.waits_for():
        argv += ["-W", "depend=afterany:" + ":".join(earlier)]
    done = submit_once(record, argv, without="PBS_DPREFIX|TMPDIR")
    if done.code and not re.search(_UNSURE, done.complaint):
        raise refusal("PBS", done)
    allocation = submitted(record, "PBS", _job_id(record))
    if not earlier and (job := _first_word(record.host, allocation.job)).unschedulable:
        cancel(record)
        hint = "fewer --nodes or less of each, another --queue, or another `select` in the profile"
        raise RequestError("PBS can never run this job", detail=job.reason, hint=hint)
    return allocation


def ask(record: FolderStore) -> JobState:
    found = _job_id(record)
    job = qstat.job_from(qstat.look_up(record.host, found) if found else {})
    if job.state != "ended" or job.end_reason:
        return job
    said = record.host.tail(_own_output(record), 50)
    return replace(job, end_reason=next((v for s, v in _LOGGED.items() if re.search(s, said)), ""))


def cancel(record: FolderStore, force: bool = False) -> None:
    await_answer(record)
    if job := _job_id(record):
        done = record.host.run(["qdel", *(["-W", "force"] if force else []), job])
        if done.code not in (0, qstat.FINISHED, qstat.UNKNOWN, _EXITING):
            raise SchedulerError("qdel failed", detail=done.complaint)
    record.host.shell('rm -f "$1"', record.variables)


def first_node(host: Host, job: str) -> tuple[str, str]:
    """Of a running job of any kind, with the job's whole id."""
    attributes = qstat.look_up(host, job)
    if attributes.get("job_state") != "R":
        raise RequestError(f"job {job} is not running", hint="qstat -anw")
    return attributes["exec_host"].partition("/")[0], attributes["id"]


def _first_word(host: Host, job: str) -> JobState:
    """PBS takes an impossible request, and says so only once its scheduler has had a look."""
    deadline, pause = time.monotonic() + _FIRST_WORD_SECONDS, 0.1
    with suppress(SchedulerError):
        while time.monotonic() < deadline:
            found = qstat.job_from(qstat.look_up(host, job))
            if found.state != "queued" or found.reason:
                return found
            time.sleep(pause)
            pause *= 2
    return JobState("queued")


def _job_id(record: FolderStore) -> str:
    def by_name() -> str:
        user = record.host.check_output("id -un").decode().strip()
        done = record.host.run(["qselect", "-u", user, "-N", record.job_plan.job_name])
        if done.code:
            raise SchedulerError("qselect failed", detail=done.complaint)
        return done.text

    return job_id(record, r"^(\d+(?:\.\S+)?)\s*$", by_name)


def _own_output(record: FolderStore) -> Path:
    """Named to qsub by a relative path, as it would take a colon in ours for a host's name."""
    return record.submission / "pbs.out"
