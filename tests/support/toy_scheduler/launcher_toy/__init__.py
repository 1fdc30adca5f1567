"""A minimal batch scheduler for launcher. It runs clusters through the `toyq` queue."""

from pathlib import Path

from launcher.backends.base import JobState
from launcher.backends.batch.scheduler import BatchJob, Scheduler
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import Host
from launcher.sites import Site


class Toy(Scheduler):
    name = "toy"
    title = "Toy"
    submit_program = "toyq"
    job_id_pattern = r"queued job (\d+)"
    hooks = Path(__file__).with_name("toy.sh")
    profile = Path(__file__).with_name("toy.toml")

    def header(self, job: BatchJob, site: Site) -> list[str]:
        resources = job.plan.resources
        return [f"#TOYQ --nodes={resources.nodes}", f"#TOYQ --seconds={resources.time}"]

    def fan_out(self, job: BatchJob, script: Path) -> list[str]:
        return ["toyq", "each", "bash", str(script), str(job.folder)]

    def submit(self, job: BatchJob) -> None:
        argv = ["toyq", "submit", f"--name={job.plan.job_name}", f"--log={job.log}"]
        argv += [f"--after={job_id}" for job_id in job.after]
        result = job.submit_once(argv)
        if result.code:
            raise RequestError("Toy refused the job", detail=result.error_text)

    def identify(self, host: Host, site: Site) -> str:
        return host.run(["hostname"]).text.strip()  # each host has a queue of its own

    def find_by_name(self, job: BatchJob) -> str:
        jobs = _list_jobs(job.host)
        return next((job_id for job_id, _, name in jobs if name == job.plan.job_name), "")

    def poll(self, job: BatchJob, job_id: str) -> JobState:
        for listed_id, state, name in _list_jobs(job.host):
            if listed_id == job_id and name != job.plan.job_name:
                return JobState("ended", found="another")
            if listed_id == job_id:
                return JobState("queued" if state == "waiting" else "running")
        log = job.host.run(["grep", "^toyq: ", str(job.log)]).text
        if "out of time" in log:
            return JobState("ended", end_reason="walltime", found="none")
        return JobState(
            "ended", end_reason="cancelled" if "cancelled" in log else None, found="none"
        )

    def cancel(self, job: BatchJob, job_id: str, force: bool) -> None:
        options = ["--force"] if force else []
        _toyq(job.host, "cancel", *options, job_id)


def _list_jobs(host: Host) -> list[list[str]]:
    """Returns the id, state and name of each job that has not ended."""
    return [line.split() for line in _toyq(host, "list").splitlines()]


def _toyq(host: Host, *words: str) -> str:
    result = host.run(["toyq", *words])
    if result.code:
        raise SchedulerError(f"toyq {words[0]} failed", detail=result.error_text)
    return result.text
