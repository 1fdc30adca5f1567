"""The commands for work by hand: `dashboard`, `run` and `stage`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

import launcher
from launcher.cli.common import (
    TakesCommand,
    cluster_options,
    one_of,
    place_options,
    setenv_option,
    source_options,
)

if TYPE_CHECKING:
    from launcher.jobs.dashboard_proxy import Tunnel


@click.command()
@click.argument("name", required=False)
@click.option("--job", metavar="ID", help="A job of yours that has called a plain ray.init().")
@click.option("--port", type=int, default=0, metavar="N", help="By default, a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@cluster_options
def dashboard(name: str | None, job: str | None, port: int, no_browser: bool, **place: Any) -> None:
    """Open a tunnel to a cluster's dashboard, and print a link that needs no token.

    It stays until Ctrl-C, which leaves the cluster running.
    """
    import threading
    from contextlib import suppress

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


@click.command(cls=TakesCommand)
@source_options
@click.option("--format", type=one_of("pack", "sif"), help="By default, the site's.")
@click.option("--workdir", metavar="DIR", help="Where the command runs; site:PATH over ssh. [.]")
@setenv_option("A variable for the command; kept secret.")
@place_options
@click.pass_obj
def run(command: list[str], /, **options: Any) -> int:
    """Run COMMAND on the login node, in the environment and with the caches of `up`.

    This is where to download models and data first, and to sync results after.
    """
    if not command:
        raise click.UsageError("put the command after --, as in: launcher run -- python fetch.py")
    return launcher.run(command, **options)


@click.command()
@source_options
@place_options
def stage(**options: Any) -> None:
    """Print the line that puts an environment on the ramdisk and activates it.

    In an interactive job: eval "$(launcher stage --env ENV)"
    """
    try:
        click.echo(launcher.stage(**options))
    except BaseException:
        if not sys.stdout.isatty():
            click.echo("false")  # or else `eval` would succeed
        raise


def _offer(tunnel: Tunnel, no_browser: bool) -> None:
    import socket
    import threading
    import webbrowser

    from launcher.util.progress import log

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


COMMANDS = (dashboard, run, stage)
