"""`submit` and `job`, on Ray's Jobs API."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import click

import launcher
from launcher.cli.common import (
    Callback,
    cluster_options,
    json_option,
    local_time,
    print_json,
    print_table,
    setenv_option,
)

if TYPE_CHECKING:
    from launcher.jobs.client import Jobs

_FOR_AN_ADDRESS = ("oc_token", "token_file", "ray_token_file", "ca_file")
job_argument = click.argument("job_id")


def reaching_jobs(callback: Callback) -> Callback:
    """The options that say whose jobs. The command gets a function that opens them."""

    @click.option(
        "--address", metavar="URL", help="Any Ray dashboard, in place of a cluster's name."
    )
    @click.option("--oc-token", is_flag=True, help="Show its proxy the token of your `oc login`.")
    @click.option("--token-file", metavar="FILE", help="Or this one. [$LAUNCHER_BEARER_TOKEN]")
    @click.option("--ray-token-file", metavar="FILE", help="Ray's own token. [$RAY_AUTH_TOKEN]")
    @click.option("--ca-file", metavar="FILE", help="A private CA to trust.")
    @cluster_options
    @functools.wraps(callback)
    def reaching(*arguments: Any, address: str | None, **options: Any) -> Any:
        access = {key: options.pop(key) for key in _FOR_AN_ADDRESS}
        place = {key: options.pop(key) for key in ("site", "ssh", "namespace", "workspace")}

        def open_jobs(name: str | None) -> Jobs:
            if address is None and not any(access.values()):
                return launcher.get(name, **place).open_jobs()
            if address is None:
                raise click.UsageError("tokens and --ca-file are for --address")
            if name:
                raise click.UsageError("give a cluster's name or --address, not both")
            return launcher.jobs_at(address, **access)

        return callback(*arguments, open_jobs=open_jobs, **options)

    return reaching


def of_named_cluster(callback: Callback) -> Callback:
    return click.option("--name", metavar="NAME", help="The cluster.")(reaching_jobs(callback))


@click.command(options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, metavar="[NAME] -- COMMAND...")
@click.option("--workdir", metavar="DIR", help="What to send and run in; or site:PATH. [.]")
@click.option("--pip", metavar="FILE", help="A requirements file to install for this job.")
@setenv_option("A variable for the job. Ray logs it: give secrets to `up`.")
@click.option("--submission-id", metavar="ID", help="If a job has it already, attach to that.")
@click.option("--detach", is_flag=True, help="Print the job's id and return.")
@reaching_jobs
@click.pass_obj
def submit(
    command: list[str], /, words: tuple[str, ...], detach: bool, open_jobs: Callback, **job: Any
) -> int:
    """Run COMMAND as a Ray job, stream its output, and exit with its code.

    Ctrl-C stops the job; a hang-up or a lost connection does not.
    """
    if not command or len(words) > 1:
        raise click.UsageError(
            "put the command after --, as in: launcher submit -- python train.py"
        )
    with open_jobs(words[0] if words else None) as jobs:
        job_id = jobs.submit(command, **job)
        if detach:
            click.echo(job_id)
            return 0
        try:
            return int(jobs.wait(job_id, sys.stdout.buffer))
        except KeyboardInterrupt:
            click.echo(f"Stopping job {job_id}", err=True)
            jobs.stop(job_id)
            raise


@click.group()
def job() -> None:
    """List, follow and stop the Ray jobs of a cluster, or of any dashboard."""


@job.command()
@of_named_cluster
@json_option
def ls(name: str | None, as_json: bool, open_jobs: Callback) -> None:
    """List the jobs."""
    with open_jobs(name) as jobs:
        found = jobs.ls()
    if as_json:
        print_json(found)
        return
    rows = [(j.id, j.state, _code(j.exit_code), local_time(j.started), j.command) for j in found]
    print_table(rows, ("ID", "STATE", "CODE", "STARTED", "COMMAND"))


@job.command()
@job_argument
@of_named_cluster
@json_option
def status(job_id: str, name: str | None, as_json: bool, open_jobs: Callback) -> None:
    """Show a job's state."""
    with open_jobs(name) as jobs:
        found = jobs.status(job_id)
    if as_json:
        print_json(found)
        return
    facts = [("id", found.id), ("state", found.state), ("exit code", _code(found.exit_code))]
    facts += [("started", local_time(found.started)), ("command", found.command)]
    print_table([*facts, ("Ray says", found.message.partition("\n")[0])])


@job.command()
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@of_named_cluster
def logs(job_id: str, follow: bool, name: str | None, open_jobs: Callback) -> None:
    """Print a job's output."""
    with open_jobs(name) as jobs:
        jobs.logs(job_id, follow=follow)


@job.command()
@job_argument
@of_named_cluster
def stop(job_id: str, name: str | None, open_jobs: Callback) -> None:
    """Stop a job, and wait until it has ended."""
    with open_jobs(name) as jobs:
        click.echo(f"{job_id} {jobs.stop(job_id).state}", err=True)


def _code(code: int | None) -> str:
    return "-" if code is None else str(code)


COMMANDS = (submit, job)
