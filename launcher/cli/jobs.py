"""`submit` and `job`, on Ray's Jobs API."""

from __future__ import annotations

import functools
import sys
from typing import Any

import click

import launcher
from launcher.cli import completion
from launcher.cli.command import Command
from launcher.cli.common import json_option, local_time, print_json, print_table
from launcher.cli.options import (
    Callback,
    lookup_options,
    name_and_command_argument,
    setenv_option,
    sync_option,
    topic_option,
)
from launcher.config.keywords import LookupOptions
from launcher.config.options import DATA

_FOR_A_CLUSTER = ("site", *LookupOptions.__annotations__)
_FOR_AN_ADDRESS = ("oc_token", "token_file", "ray_token_file", "ca_file")
job_argument = click.argument("job_id")


def reaching_jobs(callback: Callback) -> Callback:
    """Adds the options that choose a cluster or a dashboard. The callback gets `open_jobs`."""

    @click.option(
        "--address",
        metavar="URL",
        help="Use this Ray dashboard instead of a cluster that launcher started.",
    )
    @click.option(
        "--oc-token",
        is_flag=True,
        help="With --address, send the token of your `oc login` to the dashboard's proxy.",
    )
    @click.option(
        "--token-file",
        metavar="FILE",
        help="With --address, send the bearer token in this file to the dashboard's proxy. "
        "Default: the token in LAUNCHER_BEARER_TOKEN.",
    )
    @click.option(
        "--ray-token-file",
        metavar="FILE",
        help="With --address, read Ray's own token from this file. "
        "Default: the token in RAY_AUTH_TOKEN.",
    )
    @click.option(
        "--ca-file", metavar="FILE", help="With --address, trust the private CA in this file."
    )
    @lookup_options
    @functools.wraps(callback)
    def reaching(*arguments: Any, address: str | None, **options: Any) -> Any:
        access = {key: options.pop(key) for key in _FOR_AN_ADDRESS}
        place = {key: options.pop(key) for key in _FOR_A_CLUSTER}

        def open_jobs(name: str | None) -> launcher.Jobs:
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
    name_option = click.option(
        "--name",
        metavar="NAME",
        shell_complete=completion.live_clusters,
        help="The name of the cluster. Default: the only live one.",
    )
    return name_option(reaching_jobs(callback))


@click.command(
    cls=Command,
    examples=[
        "launcher submit dev -- python train.py",
        "launcher submit --address http://127.0.0.1:8265 -- python train.py",
    ],
)
@name_and_command_argument
@topic_option(
    DATA,
    "--workdir",
    metavar="DIR",
    help="The folder to upload and run the job in. One given as site:PATH is on the cluster "
    "already. Default: the current folder.",
)
@topic_option(DATA, "--pip", metavar="FILE", help="Install this requirements file for the job.")
@setenv_option(
    "Set an environment variable for the job. Its value is kept secret, except with --address."
)
@click.option(
    "--submission-id",
    metavar="ID",
    help="The ID of the job. If that job exists already, attach to it. Default: a random ID.",
)
@click.option(
    "--cpus",
    type=float,
    default=0,
    metavar="N",
    help="Reserve CPUs for the command itself. The job then waits until some node has them free.",
)
@click.option("--gpus", type=float, default=0, metavar="N", help="The same for GPUs.")
@click.option("--memory", metavar="SIZE", help="The same for memory, such as 4G.")
@click.option("--detach", is_flag=True, help="Print the job's ID and return at once.")
@sync_option
@reaching_jobs
@click.pass_obj
def submit(
    command: list[str], /, words: tuple[str, ...], detach: bool, open_jobs: Callback, **job: Any
) -> int:
    """Run COMMAND as a Ray job, stream its output, and exit with its exit code.

    NAME defaults to the only live cluster. Ctrl-C stops the job, but closing the terminal or losing
    the connection does not.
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


@job.command(cls=Command, examples=["launcher job ls dev"])
@click.argument(
    "cluster", required=False, metavar="[NAME]", shell_complete=completion.live_clusters
)
@json_option
@of_named_cluster
def ls(cluster: str | None, name: str | None, as_json: bool, open_jobs: Callback) -> None:
    """List the jobs, oldest first.

    NAME defaults to the only live cluster. It may also be given as --name.
    """
    if cluster and name:
        raise click.UsageError("give NAME or --name, not both")
    with open_jobs(cluster or name) as jobs:
        found = jobs.ls()
    if as_json:
        print_json(found)
        return
    rows = [(j.id, j.state, _code(j.exit_code), local_time(j.started), j.command) for j in found]
    print_table(rows, ("ID", "STATE", "CODE", "STARTED", "COMMAND"))


@job.command(cls=Command, examples=["launcher job status launcher-0a1b2c3d4e"])
@job_argument
@json_option
@of_named_cluster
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


@job.command(cls=Command, examples=["launcher job logs -f launcher-0a1b2c3d4e"])
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@of_named_cluster
def logs(job_id: str, follow: bool, name: str | None, open_jobs: Callback) -> None:
    """Print a job's output."""
    with open_jobs(name) as jobs:
        jobs.logs(job_id, follow=follow)


@job.command(cls=Command, examples=["launcher job stop launcher-0a1b2c3d4e"])
@job_argument
@of_named_cluster
def stop(job_id: str, name: str | None, open_jobs: Callback) -> None:
    """Stop a job, and wait until it has ended."""
    with open_jobs(name) as jobs:
        click.echo(f"{job_id} {jobs.stop(job_id).state}", err=True)


def _code(code: int | None) -> str:
    return "-" if code is None else str(code)
