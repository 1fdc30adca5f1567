"""Submits a job exactly once, and finds it again even if the scheduler's answer was lost."""

from __future__ import annotations

import re
from contextlib import suppress

from launcher.backends.batch.scheduler import BatchJob, Scheduler
from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import CommandResult, Host
from launcher.sites import Site
from launcher.util.retry import backoff, polling

_AWAIT_ANSWER = "while [[ -d $1 && ! -e $1/code ]] && ((++tries < 650)); do sleep 0.2; done"


def find_job_id(scheduler: Scheduler, job: BatchJob) -> str:
    """The id in the submit command's answer or the job's own note, or else found by its name."""
    answer = job.host.read(job.submission / "stdout")[0] or b""
    ids = re.findall(scheduler.job_id_pattern, answer.decode(errors="replace"), re.MULTILINE)
    if not ids:
        note = job.host.read(job.folder / "job-id", awaited_in=job.folder)[0] or b""
        ids = note.decode(errors="replace").split() or scheduler.find_by_name(job).split()
    return str(ids[-1]) if ids else ""


def submit_job(scheduler: Scheduler, job: BatchJob) -> str:
    """Submits the job and returns its id. Only a RequestError means that there is no job."""
    try:
        scheduler.submit(job)
    except RequestError:
        # Whatever the words of the error, a job that is in the queue has not been refused.
        with suppress(SchedulerError):
            if job_id := find_job_id(scheduler, job):
                return job_id
        raise
    for _ in polling(backoff(1, 2, 15), job.plan.lost_timeout):
        silence = ""
        try:
            if job_id := find_job_id(scheduler, job):
                return job_id
        except SchedulerError as error:
            silence = f"{error.message}: {error.detail}"
    name = job.plan.name
    raise SchedulerError(
        f"{scheduler.title} did not say whether it took the job, so {name} may be running",
        detail=f"{job.host.tail(job.submission / 'stderr', 5)}\n{silence}",
        hint=f"launcher status {name}, or launcher down {name}, once {scheduler.title} answers",
    )


def await_answer(job: BatchJob) -> None:
    """Waits for a submission that is under way, so that its job does not appear after a cancel."""
    job.host.shell(_AWAIT_ANSWER, job.submission)


def refusal(scheduler: Scheduler, result: CommandResult) -> RequestError:
    """The error for a submit command that said no."""
    hint = "--dry-run shows the header that was sent"
    return RequestError(f"{scheduler.title} refused the job", detail=result.error_text, hint=hint)


def require_submit_program(scheduler: Scheduler, request: Request) -> None:
    """Raises RequestError unless the request's host is a login node for this scheduler."""
    host = request.host
    if host.has_program(scheduler.submit_program):
        return
    hint = "--ssh USER@HOST, or run launcher on the site's login node"
    raise RequestError(
        f"{request.site.name} runs {scheduler.title}, and {host.ssh or 'this machine'} "
        f"has no {scheduler.submit_program}",
        hint="another --ssh or --site" if host.ssh else hint,
    )


def identity_of(scheduler: Scheduler | None, host: Host, site: Site) -> str:
    """The scheduler's name for a new plan. Without one, its job is known by its name alone."""
    with suppress(SchedulerError):
        if scheduler:
            return scheduler.identify(host, site)
    return ""
