"""`up`."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from launcher.cli.common import (
    TakesCommand,
    namespace_option,
    one_of,
    place_options,
    setenv_option,
    source_options,
)


@click.command(cls=TakesCommand)
@click.option("--name", metavar="NAME", help="What to call the cluster.")
@source_options
@click.option("--format", type=one_of("pack", "sif"), help="By default, the site's.")
@click.option(
    "--mount", multiple=True, metavar="SOURCE:TARGET[:ro]", help="For a SIF; for pods, pvc:NAME."
)
@click.option("--nodes", type=int, metavar="N", help="Nodes, counting the head.")
@click.option("--size", metavar="NAME", help="One of those that `launcher sites SITE` lists.")
@click.option("--cpus", type=int, metavar="N", help="CPUs on each node.")
@click.option("--gpus", type=int, metavar="N", help="GPUs on each node.")
@click.option("--memory", metavar="8G", help="Each node's whole allocation.")
@click.option("--time", metavar="1h", help="The walltime, with a unit or as HH:MM:SS.")
@click.option("--idle-timeout", metavar="30m", help="With no command: end once idle. Or `never`.")
@click.option(
    "--max-restarts", type=int, metavar="N", help="After walltime, preemption or a lost node."
)
@click.option("--warn-before", metavar="2m", help="When to warn the command of the walltime.")
@click.option("--account", metavar="NAME", help="The account to charge.")
@click.option("--partition", "--queue", metavar="NAME", help="By default, the first that fits.")
@click.option("--workdir", metavar="DIR", help="Where the command runs; site:PATH over ssh. [.]")
@setenv_option("A variable for every node; kept secret.")
@click.option(
    "--storage", metavar="s3://BUCKET/PREFIX", help="Passed on with your AWS_* or MINIO_*."
)
@click.option("--storage-ca", metavar="FILE", help="The storage's private CA.")
@click.option("--image", metavar="REF", help="Kubernetes: an image that is in a registry.")
@click.option("--registry", metavar="HOST/PROJECT", help="Kubernetes: where to push a built one.")
@namespace_option
@click.option("--context", metavar="NAME", help="Kubernetes: another context of your kubeconfig.")
@click.option("--head-cpus", type=int, metavar="N", help="Kubernetes: for a smaller head.")
@click.option("--head-gpus", type=int, metavar="N", help="Kubernetes: likewise.")
@click.option("--head-memory", metavar="4G", help="Kubernetes: likewise.")
@click.option(
    "--secret", "secrets", multiple=True, metavar="NAME", help="Kubernetes: its keys as variables."
)
@click.option("--service-account", metavar="NAME", help="Kubernetes: what the pods run as.")
@click.option("--pod-patch", metavar="FILE", help="Kubernetes: YAML to merge into each pod.")
@click.option("--route", metavar="URL", help="Kubernetes: the dashboard's Route or Gateway.")
@click.option("--timeline", is_flag=True, help="Save Ray's timeline at the end.")
@click.option("--no-auth", is_flag=True, help="Run without a token, as Ray before 2.52 must.")
@click.option("--detach", is_flag=True, help="Return as soon as the job is queued.")
@click.option("--dry-run", is_flag=True, help="Only print the job script or the manifests.")
@place_options
@click.pass_obj
def up(
    command: list[str],
    /,
    site: str | None,
    name: str | None,
    workdir: str | None,
    setenv: dict[str, str],
    mount: tuple[str, ...],
    timeline: bool,
    no_auth: bool,
    detach: bool,
    dry_run: bool,
    **options: Any,
) -> int:
    """Start a Ray cluster, and run COMMAND on its head.

    With a command: streams its output, releases the nodes and exits with its code. Ctrl-C stops
    the cluster; a hang-up does not. Without one: prints the cluster's name once it is ready.
    """
    from launcher.api import start
    from launcher.lifecycle.request import resolve_request
    from launcher.lifecycle.submit import plan_cluster, render
    from launcher.util.progress import log

    options["secrets"] = options["secrets"] or None
    run: dict[str, Any] = {
        "name": name,
        "command": command,
        "workdir": workdir,
        "setenv": setenv,
        "mounts": mount,
        "timeline": timeline,
        "auth": not no_auth,
    }
    if dry_run:
        draft = plan_cluster(resolve_request(site, **options), dry_run=True, **run)
        sys.stdout.buffer.write(os.fsencode(render(draft)))
        return 0

    started = start.up(site=site, detach=True, **run, **options)
    try:
        if command and not detach:
            return started.wait(sys.stdout.buffer, sys.stderr.buffer)
        if not detach:
            started.wait_until_ready()
            log.info("`launcher down %s` ends it", started.name)
    except KeyboardInterrupt:
        log.info("Stopping %s", started.name)
        try:
            started.down()
        except KeyboardInterrupt:
            started.down(force=True)
        raise
    click.echo(started.name)
    return 0


COMMANDS = (up,)
