"""What the commands that hold a local port open have in common."""

from __future__ import annotations

import os
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress

import click

import launcher
from launcher.util.progress import log

no_browser_option = click.option(
    "--no-browser", is_flag=True, help="Print the link without opening a browser."
)


def offer_link(link: str, port: int, link_for_browser: Callable[[], str] | None) -> None:
    """Prints a link. `link_for_browser` gives one that is safe on a browser's command line."""
    click.echo(link)
    if "SSH_CONNECTION" in os.environ:
        forward = f"{port}:127.0.0.1:{port}"
        log.info("For a browser on your own machine: ssh -NL %s %s", forward, socket.gethostname())
    elif link_for_browser and (
        sys.platform == "darwin" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
    ):
        threading.Thread(target=webbrowser.open, args=(link_for_browser(),), daemon=True).start()
    log.info("The tunnel stays until Ctrl-C")


def stay_until_end(cluster: launcher.Cluster) -> None:
    with suppress(launcher.ClusterError):  # `status` and `wait` are for how it ended
        cluster.wait()
    click.echo(f"{cluster.name} has ended", err=True)
