"""`up`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

import click

import launcher
from launcher.cli.command import TakesCommand
from launcher.cli.common import stream_until_end
from launcher.cli.options import options_of, setenv_option, topic_option, workdir_option
from launcher.config.keywords import UpOptions
from launcher.config.options import DATA
from launcher.util.progress import log


@click.command(
    cls=TakesCommand,
    examples=[
        "launcher up -- python train.py",
        "launcher up --site slurm --nodes 4 --gpus 1 --time 2h -- python train.py",
        "launcher up --site slurm --name dev --size small",
        "launcher up --site slurm --nodes 4 --dry-run",
    ],
)
@click.option(
    "--name",
    metavar="NAME",
    help="The name of the cluster. Default: the script's name with a random suffix.",
)
@click.option("--detach", is_flag=True, help="Return as soon as the job is queued.")
@click.option(
    "--dry-run", is_flag=True, help="Print the job script or the manifests, and start nothing."
)
@click.option("--timeline", is_flag=True, help="Save Ray's timeline among the results.")
@click.option(
    "--no-auth",
    is_flag=True,
    help="Run without a Ray token, as Ray before 2.52 must. Anyone who can reach the nodes can "
    "then run code as you.",
)
@workdir_option
@setenv_option("Set an environment variable on every node, and keep its value secret.")
@topic_option(
    DATA,
    "--mount",
    "mounts",
    multiple=True,
    metavar="SOURCE:TARGET[:ro]",
    help="Bind a folder into a SIF. For pods, SOURCE is pvc:NAME, secret:NAME or configmap:NAME. "
    "May be repeated.",
)
@options_of(UpOptions)
@click.pass_obj
def up(command: list[str], /, no_auth: bool, detach: bool, dry_run: bool, **options: Any) -> int:
    """Start a Ray cluster, and run COMMAND on its head node.

    The environment is locked and built first if necessary. With a command, `up` streams its
    output, releases the nodes and exits with its exit code. Without one, it prints the cluster's
    name once the cluster is ready, and leaves it running.

    Ctrl-C stops the cluster, but closing the terminal does not. Most options can also be set in
    launcher.toml, or in an environment variable such as LAUNCHER_ACCOUNT.
    """
    if dry_run:
        script = launcher.dry_run(command, auth=not no_auth, **options)
        sys.stdout.buffer.write(os.fsencode(script))
        return 0

    cluster = launcher.up(command, auth=not no_auth, detach=True, **options)
    try:
        if command and not detach:
            return _run_to_end(cluster)
        if not detach:
            cluster.wait_until_ready()
            log.info("`launcher down %s` ends it", cluster.name)
    except KeyboardInterrupt:
        log.info("Stopping %s", cluster.name)
        try:
            cluster.down()
        except KeyboardInterrupt:
            cluster.down(force=True)
        raise
    click.echo(cluster.name)
    return 0


def _run_to_end(cluster: launcher.Cluster) -> int:
    try:
        code = stream_until_end(cluster)
    except launcher.ClusterError:
        _report_usage(cluster)
        raise
    _report_usage(cluster)
    return code


def _report_usage(cluster: launcher.Cluster) -> None:
    with suppress(launcher.LauncherError, OSError):  # it must not change the exit code
        usage = cluster.usage()
        if any(node.overall for node in usage.nodes):
            log.info("%s (launcher usage %s)", usage.summary(), cluster.reference)
