"""The commands that act on several clusters at once: `ls`, `wait`, `down` and `rm`."""

from __future__ import annotations

import shlex
import sys
from datetime import datetime, timezone
from typing import Any

import click

import launcher
from launcher.cli import completion
from launcher.cli.command import Command
from launcher.cli.common import (
    ask_about_owner,
    json_option,
    print_json,
    print_table,
    stream_until_end,
)
from launcher.cli.options import lookup_options, name_argument
from launcher.errors import FAILURE_CODE, ClusterError
from launcher.util.text import printable, shortened
from launcher.util.units import counted, show_rounded_time, show_size

_ENDED_SHOWN = 5
_COMMAND_WIDTH = 40


@click.command(
    cls=Command, examples=["launcher ls", "launcher ls train", "launcher ls --all --site slurm"]
)
@name_argument
@click.option(
    "--all",
    "-a",
    "everything",
    is_flag=True,
    help="List every cluster that has ended too, and the earlier runs of each name.",
)
@json_option
@lookup_options
def ls(name: str | None, everything: bool, as_json: bool, **place: Any) -> None:
    """List the live clusters, and the last five that ended. With NAME, list its every run.

    AGE is the time since a cluster was submitted, and USED is the time for which its job has run.
    An earlier run of a name is shown as NAME/N, which the other commands accept.
    """
    everything = everything or name is not None
    ended = None if everything else _ENDED_SHOWN + 1  # one more shows that some are left out
    statuses = launcher.status_all(launcher.ls(name=name, earlier=everything, ended=ended, **place))
    over = [status.folder for status in statuses if status.ending and not status.claim]
    hidden = [] if everything else over[:-_ENDED_SHOWN]
    statuses = [status for status in statuses if status.folder not in hidden]
    if as_json:
        print_json(statuses)
        return
    _print_clusters(statuses)
    for each in (status for status in statuses if status.ending and status.claim):
        click.echo(f"pvc:{each.claim} is held until `launcher pull {each.reference}`")
    if not everything and (hidden or any(status.run > 1 for status in statuses)):
        click.echo("`launcher ls --all` lists the earlier runs too", err=True)
    if not (name or any(place.values())):
        _mention_unasked_sites(statuses)


@click.command(cls=Command, examples=["launcher wait train-3f2a", "launcher wait -q a b c"])
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.clusters)
@click.option("--quiet", "-q", is_flag=True, help="Do not print the command's output.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print a list of the final statuses, and no output."
)
@lookup_options
def wait(names: tuple[str, ...], quiet: bool, as_json: bool, **place: Any) -> int:
    """Stream a cluster's output until it ends, and exit with its command's exit code.

    With several names, it prints the output of one cluster after another, and waits for them all.
    The exit code is then that of the first in the list that did not exit 0.

    NAME may also be NAME/N or a job id. It defaults to the only live cluster, or else the newest.
    Ctrl-C leaves the clusters running.
    """
    clusters = _named_clusters(names, place)
    if len(clusters) == 1 and not as_json:
        return clusters[0].wait() if quiet else stream_until_end(clusters[0])
    streams = () if quiet or as_json else (sys.stdout.buffer, sys.stderr.buffer)
    statuses = launcher.wait_all(clusters, *streams)
    if as_json:
        print_json(statuses)
    else:
        click.echo(err=True)
        print_table([(each.reference, each.state, each.remark) for each in statuses], err=True)
    codes = (each.ending.exit_code if each.ending else FAILURE_CODE for each in statuses)
    return next(filter(None, codes), 0)


@click.command(
    cls=Command, examples=["launcher down dev", "launcher down a b c", "launcher down --all"]
)
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=completion.live_clusters)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Stop every live cluster, or those of --site and --workspace. It asks first.",
)
@click.option(
    "--yes", "-y", is_flag=True, help="Do not ask, with --all or about another user's cluster."
)
@click.option(
    "--force", is_flag=True, help="Cancel the job at once, without asking the head to stop."
)
@click.option("--json", "as_json", is_flag=True, help="Print a list of the final statuses.")
@lookup_options
def down(
    names: tuple[str, ...], everything: bool, yes: bool, force: bool, as_json: bool, **place: Any
) -> None:
    """Stop clusters and release their nodes. Results and logs are kept.

    NAME may also be NAME/N or a job id. It defaults to the only live cluster, or else the newest.
    If one of several names is wrong, nothing is stopped.
    """
    if everything and names:
        raise click.UsageError("give names or --all, not both")
    clusters = _all_live_clusters(place, yes) if everything else _named_clusters(names, place)
    for cluster in clusters:
        ask_about_owner(cluster, "Stop", yes)
    statuses = launcher.down_all(clusters, force=force)
    if as_json:
        print_json(statuses)
    for status in statuses:  # a stop fails only if results were lost in it
        if status.state == "failed" and status.ending and status.ending.cause == "down":
            raise status.error() or ClusterError(status.remark)


@click.command(cls=Command, examples=["launcher rm train/2", "launcher rm --older-than 30d"])
@click.argument("names", nargs=-1, metavar="[NAME[/N]]...", shell_complete=completion.clusters)
@click.option(
    "--older-than",
    metavar="TIME",
    help="Delete every run that ended longer ago than this, or only those of the given names.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
@lookup_options
def rm(names: tuple[str, ...], yes: bool, as_json: bool, **options: Any) -> None:
    """Delete ended runs, with their results and logs. It lists the results, and asks first.

    A name that has several runs needs its number, as NAME/N. If one of several names cannot be
    deleted, none is. Your own folder, S3 and a PVC that you have mounted are never touched.
    """

    def confirm(runs: list[launcher.EndedRun]) -> bool:
        rows = [(run.reference, run.site, run.state, _results_of(run)) for run in runs]
        print_table(rows, ("RUN", "SITE", "STATE", "RESULTS"), err=True)
        if not yes:
            _require_yes("rm", "delete", "deleted", counted(len(runs), "run"))
        return True

    deleted = launcher.rm(names, confirm=confirm, **options)
    if as_json:
        print_json(deleted)
    click.echo(f"Deleted {counted(len(deleted), 'run')}", err=True)


def _results_of(run: launcher.EndedRun) -> str:
    if run.claim:
        return f"all that is on pvc:{run.claim}"
    return f"{show_size(run.size)}: {shortened(list(run.results))}" if run.results else "none"


def _require_yes(asker: str, verb: str, participle: str, amount: str) -> None:
    if not sys.stdin.isatty():
        message = f"{asker} would {verb} {amount}, and there is no terminal to ask on"
        raise ClusterError(message, hint="--yes")
    if not click.confirm(f"{verb.capitalize()} {amount}?", err=True):
        raise ClusterError(f"nothing was {participle}")


def _mention_unasked_sites(statuses: list[launcher.Status]) -> None:
    """A plain `ls` logs in only where this machine knows of a live cluster."""
    asked = {each.site for each in statuses if not each.ending}
    remote = {each.site for each in statuses if each.ssh or not each.folder.startswith("/")}
    for site in sorted(remote - asked):
        click.echo(f"`launcher ls --site {site}` lists what other machines have started", err=True)


def _named_clusters(names: tuple[str, ...], place: dict[str, Any]) -> list[launcher.Cluster]:
    return launcher.get_all(names, **place) if names else [launcher.get(**place)]


def _all_live_clusters(place: dict[str, Any], is_confirmed: bool) -> list[launcher.Cluster]:
    """Returns the very clusters that the user has agreed to, and none that started since."""
    clusters = launcher.ls(ended=0, exact=True, **place)
    statuses = zip(clusters, launcher.status_all(clusters), strict=True)
    live = {cluster: status for cluster, status in statuses if not status.ending}
    if not live:
        click.echo("No cluster is live", err=True)
    elif not is_confirmed:
        _print_clusters(list(live.values()), err=True)
        _require_yes("--all", "stop", "stopped", counted(len(live), "cluster"))
    return list(live)


def _print_clusters(statuses: list[launcher.Status], err: bool = False) -> None:
    heading = ("NAME", "SITE", "STATE", "NODES", "JOB", "AGE", "USED", "COMMAND", "NOTE")
    print_table([_row(status) for status in statuses], heading, err=err)


def _row(status: launcher.Status) -> tuple[object, ...]:
    age = datetime.now(timezone.utc) - datetime.fromisoformat(status.created)
    command = printable(shlex.join(status.command))
    if len(command) > _COMMAND_WIDTH:
        command = command[: _COMMAND_WIDTH - 3] + "..."
    return (
        status.reference,
        status.site,
        status.state,
        len(status.nodes) if status.state == "running" else status.resources.total_nodes,
        status.job or "-",
        show_rounded_time(age.total_seconds()),
        "-" if status.time_used is None else show_rounded_time(status.time_used),
        command or "-",
        status.remark,
    )
