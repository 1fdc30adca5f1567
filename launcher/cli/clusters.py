"""The commands that act on a cluster that `up` started."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

import launcher
from launcher.cli.common import json_option, print_json, print_table, site_option

if TYPE_CHECKING:
    from launcher.status import Status

name_argument = click.argument("name", required=False)
_ENDED_SHOWN = 5


@click.command()
@click.option("--all", "-a", "everything", is_flag=True, help="Also those that ended long ago.")
@site_option
@json_option
def ls(everything: bool, site: str | None, as_json: bool) -> None:
    """List the live clusters, and the last few that ended."""
    statuses = [cluster.status() for cluster in launcher.ls(site)]
    if not everything:
        hidden = [status.folder for status in statuses if status.ending][:-_ENDED_SHOWN]
        statuses = [status for status in statuses if status.folder not in hidden]
    if as_json:
        print_json(statuses)
        return
    rows = [
        (s.name, s.site, s.state, s.resources.nodes, s.job or "-", _when(s), _remark(s))
        for s in statuses
    ]
    print_table(rows, ("NAME", "SITE", "STATE", "NODES", "JOB", "CREATED", "NOTE"))


@click.command()
@name_argument
@site_option
@json_option
def status(name: str | None, site: str | None, as_json: bool) -> None:
    """Show a cluster's state, its nodes and where its files are."""
    import shlex

    from launcher.units import show_size

    found = launcher.get(name, site).status()
    if as_json:
        print_json(found)
        return
    live = found.state == "running"
    facts = {
        "name": found.name,
        "state": f"{found.state}: {_remark(found)}".removesuffix(": "),
        "site": found.site + (f", job {found.job}" if found.job else ""),
        "created": _when(found),
        "asked for": found.resources,
        "environment": found.environment,
        "command": shlex.join(found.command),
        "address": live and found.address,
        "dashboard": live and f"{found.dashboard} on {found.nodes[0].name}",
        "results": found.output,
        "folder": found.folder,
    }
    print_table([fact for fact in facts.items() if fact[1]])
    if found.nodes:
        click.echo()
        rows = [
            (n.name, n.address, n.cpus, n.gpus, *map(show_size, (n.heap, n.object_store)), n.prefix)
            for n in found.nodes
        ]
        print_table(rows, ("NODE", "ADDRESS", "CPUS", "GPUS", "HEAP", "OBJECTS", "STAGED AT"))
    if error := found.error():
        click.echo(f"\n{error}")


@click.command()
@name_argument
@click.option("--follow", "-f", is_flag=True, help="Go on until the cluster ends.")
@click.option("--node", metavar="NODE", help="That node's own log: staging and Ray's start.")
@click.option("--job", is_flag=True, help="What the scheduler and the job script said.")
@site_option
def logs(name: str | None, follow: bool, node: str | None, job: bool, site: str | None) -> None:
    """Print the command's output, during the run or after it."""
    if node and job:
        raise click.UsageError("give --node or --job, not both")
    launcher.get(name, site).logs(node=node, job=job, follow=follow)


@click.command()
@name_argument
@click.option("--quiet", "-q", is_flag=True, help="Leave out the command's output.")
@site_option
def wait(name: str | None, quiet: bool, site: str | None) -> int:
    """Stream a cluster's output until it ends, and exit with its code.

    Ctrl-C leaves the cluster running.
    """
    cluster = launcher.get(name, site)
    return cluster.wait() if quiet else cluster.wait(sys.stdout.buffer, sys.stderr.buffer)


@click.command("exec", options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, metavar="[NAME] -- COMMAND...")
@site_option
@click.pass_obj
def execute(command: list[str], words: tuple[str, ...], site: str | None) -> int:
    """Run COMMAND on a cluster's head, where a plain ray.init() finds it."""
    if not command or len(words) > 1:
        raise click.UsageError("put the command after --, as in: launcher exec -- ray status")
    return launcher.get(words[0] if words else None, site).exec(command, stdin=0)


@click.command()
@name_argument
@click.option("--force", is_flag=True, help="Cancel the job at once, without asking the head.")
@site_option
def down(name: str | None, force: bool, site: str | None) -> None:
    """Stop a cluster and release its nodes. Results and logs stay."""
    ended = launcher.get(name, site).down(force=force)
    remark = "" if ended.state == "stopped" else f" ({_remark(ended)})"
    click.echo(f"{ended.name} {ended.state}{remark}", err=True)


def _remark(status: Status) -> str:
    if not status.ending:
        return " ".join(status.reason.split())
    summary = status.ending.message.partition("\n")[0]
    on_node = status.ending.cause == "failure" and status.ending.node
    return f"{status.ending.node}: {summary}" if on_node else summary


def _when(status: Status) -> str:
    from datetime import datetime

    return f"{datetime.fromisoformat(status.created).astimezone():%Y-%m-%d %H:%M}"


COMMANDS = (ls, status, logs, wait, execute, down)
