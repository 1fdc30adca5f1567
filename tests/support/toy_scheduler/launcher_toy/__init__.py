"""A minimal batch scheduler for launcher. It runs clusters through the `toyq` queue."""

from collections.abc import Mapping
from pathlib import Path

from launcher.backends.base import JobState
from launcher.backends.batch.scheduler import BatchJob, Scheduler
from launcher.errors import SchedulerError
from launcher.hosts import Host
from launcher.sites import Site

END_REASONS = {"^toyq: job is out of time": "walltime", "^toyq: job cancelled": "cancelled"}


class Toy(Scheduler):
    name = "toy"
    title = "Toy"
    submit_program = "toyq"
    job_id_pattern = r"queued job (\d+)"
    end_reasons = END_REASONS
    hooks = Path(__file__).with_name("toy.sh")
    profile = Path(__file__).with_name("toy.toml")

    def header(self, job: BatchJob, site: Site) -> list[str]:
        resources = job.plan.resources
        return [f"#TOYQ --nodes={resources.nodes}", f"#TOYQ --seconds={resources.time}"]

    def fan_out(self, job: BatchJob, script: Path) -> list[str]:
        return ["toyq", "each", "bash", str(script), str(job.folder)]

    def submit_command(self, job: BatchJob) -> list[str]:
        argv = ["toyq", "submit", f"--name={job.plan.job_name}", f"--log={job.log}"]
        argv += [f"--after={job_id}" for job_id in job.after]
        return [*argv, str(job.script)]

    def identify(self, host: Host, site: Site) -> str:
        return host.run(["hostname"]).text.strip()  # each host has a queue of its own

    def list_jobs(self, host: Host, identity: str, ids: Mapping[str, str]) -> list[JobState]:
        rows = (line.split() for line in _toyq(host, "list").splitlines())
        return [
            JobState("queued" if state == "waiting" else "running", job_id=job_id, name=name)
            for job_id, state, name in rows
        ]

    def cancel(self, job: BatchJob, job_id: str, force: bool) -> None:
        options = ["--force"] if force else []
        _toyq(job.host, "cancel", *options, job_id)


def _toyq(host: Host, *words: str) -> str:
    result = host.run(["toyq", *words])
    if result.code:
        raise SchedulerError(f"toyq {words[0]} failed", detail=result.error_text)
    return result.text
