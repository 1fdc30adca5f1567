"""`up` and `rerun`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

import click

import launcher
from launcher.cli import completion
from launcher.cli.command import TakesCommand
from launcher.cli.common import stream_until_end
from launcher.cli.options import (
    Callback,
    Decorator,
    options_of,
    setenv_option,
    topic_option,
    workdir_option,
)
from launcher.config.keywords import UpOptions
from launcher.config.options import DATA
from launcher.util.progress import log


def _name_option(default: str) -> Decorator:
    text = f"The name of the cluster. Default: {default}."
    return click.option("--name", metavar="NAME", help=text)


def _start_options(callback: Callback) -> Callback:
    """Adds the options that `up` and `rerun` share, and that are no settings."""
    options = [
        click.option("--detach", is_flag=True, help="Return as soon as the job is queued."),
        click.option("--timeline", is_flag=True, help="Save Ray's timeline among the results."),
        click.option(
            "--no-auth",
            is_flag=True,
            help="Run without a Ray token, as Ray before 2.52 must. Anyone who can reach the "
            "nodes can then run code as you.",
        ),
        setenv_option("Set an environment variable on every node, and keep its value secret."),
        topic_option(
            DATA,
            "--mount",
            "mounts",
            multiple=True,
            metavar="SOURCE:TARGET[:ro]",
            help="Bind a folder into a SIF. For pods, SOURCE is pvc:NAME, secret:NAME or "
            "configmap:NAME. May be repeated.",
        ),
    ]
    for option in reversed(options):
        callback = option(callback)
    return callback


@click.command(
    cls=TakesCommand,
    examples=[
        "launcher up -- python train.py",
        "launcher up --site slurm --nodes 4 --gpus 1 --time 2h -- python train.py",
        "launcher up --site slurm --name dev --size small",
        "launcher up --site slurm --nodes 4 --dry-run",
    ],
)
@_name_option("the script's name with a random suffix")
@click.option(
    "--dry-run", is_flag=True, help="Print the job script or the manifests, and start nothing."
)
@workdir_option
@_start_options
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
    return _follow(cluster, bool(command), detach)


@click.command(
    cls=TakesCommand,
    examples=[
        "launcher rerun train",
        "launcher rerun train/2 --resume --time 4h",
        "launcher rerun train --name train-lr -- python train.py --lr 0.01",
    ],
)
@click.argument("run", metavar="[NAME[/N]]", required=False, shell_complete=completion.clusters)
@click.option("--resume", is_flag=True, help="Begin with a copy of the earlier run's results.")
@_name_option("the earlier run's")
@topic_option(
    DATA,
    "--workdir",
    metavar="DIR",
    help="Run the code that this folder has now, in place of the earlier run's.",
)
@_start_options
@options_of(UpOptions, site_help="The site to look at. The new run is at the earlier one's.")
@click.pass_obj
def rerun(
    command: list[str], /, run: str | None, no_auth: bool, detach: bool, **options: Any
) -> int:
    """Run an earlier run again, with the same code, environment and options.

    An option or a COMMAND that you give replaces the earlier run's. One that you leave out is as
    it was, whatever the default below. The run's variables are needed again, from your shell,
    --env-file or --setenv.

    NAME may also be a job id. It defaults to the only live cluster, or else the newest.
    """
    options["timeline"] = options["timeline"] or None
    cluster = launcher.rerun(run, command, auth=False if no_auth else None, detach=True, **options)
    return _follow(cluster, bool(cluster.status(or_unknown=True).command), detach)


def _follow(cluster: launcher.Cluster, has_command: bool, detach: bool) -> int:
    try:
        if has_command and not detach:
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
