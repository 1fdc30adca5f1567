"""The commands for work by hand: `dashboard`, `run` and `stage`."""

from __future__ import annotations

import os
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from typing import Any

import click

import launcher
from launcher.cli.command import Command, TakesCommand
from launcher.cli.options import (
    live_name_argument,
    lookup_options,
    options_of,
    setenv_option,
    workdir_option,
)
from launcher.config.keywords import RunOptions, StageOptions
from launcher.util.progress import log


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
@click.option("--no-browser", is_flag=True, help="Print the link without opening a browser.")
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
        with suppress(launcher.ClusterError):  # `status` and `wait` are for how it ended
            cluster.wait()
    click.echo(f"{cluster.name} has ended", err=True)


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
    click.echo(tunnel.link)
    if "SSH_CONNECTION" in os.environ:
        forward = f"{tunnel.port}:127.0.0.1:{tunnel.port}"
        log.info("For a browser on your own machine: ssh -NL %s %s", forward, socket.gethostname())
    elif not no_browser and (
        sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
    ):
        link = tunnel.single_use_link()
        threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
    log.info("The tunnel stays until Ctrl-C")
