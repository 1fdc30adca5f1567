"""What Slurm and PBS have in common: submitting a job exactly once, and finding it again."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from launcher.config.request import Request
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import CommandResult
from launcher.state.folder_store import Allocation, FolderStore


def require_scheduler(request: Request) -> None:
    site, host = request.site, request.host
    if not host.has_program(site.submitter):
        scheduler = "Slurm" if site.backend == "slurm" else "PBS"
        raise RequestError(
            f"{site.name} runs {scheduler}, and {host.ssh or 'this machine'} "
            f"has no {site.submitter}",
            hint="another --ssh or --site"
            if host.ssh
            else "--ssh USER@HOST, or run launcher on the site's login node",
        )


def submit_once(record: FolderStore, argv: Sequence[str], without: str) -> CommandResult:
    """If the connection breaks, the call is made again, and gives the first one's answer."""
    once = ["bash", str(record.runtime / "once.sh"), str(record.submission)]
    return record.host.run([*once, *argv, record.script], without=without, timeout=140)


def await_answer(record: FolderStore) -> None:
    """A submission that is under way would otherwise make its job after we have looked."""
    script = "while [[ -d $1 && ! -e $1/code ]] && ((++tries < 650)); do sleep 0.2; done"
    if not record.allocation():
        record.host.shell(script, record.submission)


def refusal(scheduler: str, done: CommandResult) -> RequestError:
    hint = "--dry-run shows the header that was sent"
    return RequestError(f"{scheduler} refused the job", detail=done.complaint, hint=hint)


def submitted(record: FolderStore, scheduler: str, job: str) -> Allocation:
    if not job:
        raise SchedulerError(
            f"{scheduler} did not say whether it took the job",
            hint=f"launcher status {record.plan.name}, in a minute",
        )
    return Allocation(job)


def job_id(record: FolderStore, pattern: str, by_name: Callable[[], str]) -> str:
    """Without a clear answer the job may exist all the same. Its name is unique, so look."""
    if allocation := record.allocation():
        return allocation.job
    answer = (record.host.read(record.submission / "stdout")[0] or b"").decode(errors="replace")
    if not (ids := re.findall(pattern, answer, re.M) or by_name().split()):
        return ""
    with suppress(OSError):
        record.save_allocation(Allocation(ids[-1]))
    return str(ids[-1])
