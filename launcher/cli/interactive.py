"""The commands for work by hand: `dashboard`, `run` and `stage`."""

from __future__ import annotations

import sys
import threading
from typing import Any

import click

import launcher
from launcher.cli.browser import no_browser_option, offer_link, stay_until_end
from launcher.cli.command import Command, TakesCommand
from launcher.cli.options import (
    live_name_argument,
    lookup_options,
    options_of,
    setenv_option,
    workdir_option,
)
from launcher.config.keywords import RunOptions, StageOptions


@click.command(
    cls=Command, examples=["launcher dashboard", "launcher dashboard --site slurm --job 1234"]
)
@live_name_argument
@click.option(
    "--job",
    metavar="ID",
    help="Open the dashboard of a Slurm or PBS job of yours that has called a plain ray.init().",
)
@click.option(
    "--port",
    type=int,
    default=0,
    metavar="N",
    help="The port to listen on at 127.0.0.1. Default: a free one.",
)
@no_browser_option
@lookup_options
def dashboard(name: str | None, job: str | None, port: int, no_browser: bool, **place: Any) -> None:
    """Open a tunnel to a cluster's dashboard, and print a link that needs no token.

    NAME defaults to the only live cluster. The tunnel stays open until Ctrl-C, which leaves the
    cluster running.
    """
    if name and job:
        raise click.UsageError("give NAME or --job, not both")
    if job:
        with launcher.job_dashboard(job, port=port, site=place["site"], ssh=place["ssh"]) as tunnel:
            _offer(tunnel, no_browser)
            threading.Event().wait()
        return
    cluster = launcher.get(name, **place)
    with cluster.dashboard(port) as tunnel:
        _offer(tunnel, no_browser)
        stay_until_end(cluster)


@click.command(cls=TakesCommand, examples=["launcher run --site slurm -- python download.py"])
@workdir_option
@setenv_option("Set an environment variable for the command, and keep its value secret.")
@options_of(RunOptions)
@click.pass_obj
def run(command: list[str], /, **options: Any) -> int:
    """Run COMMAND on the login node, with the same environment and caches as `up`.

    Use it to download models and data before a job, and to upload results after it.
    """
    if not command:
        raise click.UsageError("put the command after --, as in: launcher run -- python fetch.py")
    return launcher.run(command, **options)


@click.command(cls=Command, examples=['eval "$(launcher stage --env ray-cpu)"'])
@options_of(StageOptions)
def stage(**options: Any) -> None:
    """Print a line of shell code that unpacks an environment on the ramdisk and activates it.

    Run that line in an interactive job, such as one from `salloc` or `qsub -I`.
    """
    try:
        click.echo(launcher.stage(**options))
    except BaseException:
        if not sys.stdout.isatty():
            click.echo("false")  # or else `eval` would succeed
        raise


def _offer(tunnel: launcher.Tunnel, no_browser: bool) -> None:
    offer_link(tunnel.link, tunnel.port, None if no_browser else tunnel.single_use_link)
