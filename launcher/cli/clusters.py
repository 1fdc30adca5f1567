"""The commands that act on a cluster that `up` started."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

import launcher
from launcher.cli.common import cluster_options, json_option, local_time, print_json, print_table

if TYPE_CHECKING:
    from launcher.state.model import Status

name_argument = click.argument("name", required=False)
_ENDED_SHOWN = 5


@click.command()
@click.option("--all", "-a", "everything", is_flag=True, help="Also those that ended long ago.")
@cluster_options
@json_option
def ls(everything: bool, as_json: bool, **place: Any) -> None:
    """List the live clusters, and the last few that ended."""
    from launcher.api.cluster import status_if_reachable

    statuses = [status_if_reachable(cluster) for cluster in launcher.ls(**place)]
    if not everything:
        hidden = [status.folder for status in statuses if status.ending][:-_ENDED_SHOWN]
        statuses = [status for status in statuses if status.folder not in hidden]
    if as_json:
        print_json(statuses)
        return
    rows = [
        (
            s.name,
            s.site,
            s.state,
            len(s.nodes) if s.state == "running" else s.resources.nodes,
            s.job or "-",
            local_time(s.created),
            _remark(s),
        )
        for s in statuses
    ]
    print_table(rows, ("NAME", "SITE", "STATE", "NODES", "JOB", "CREATED", "NOTE"))


@click.command()
@name_argument
@cluster_options
@json_option
def status(name: str | None, as_json: bool, **place: Any) -> None:
    """Show a cluster's state, its nodes and where its files are."""
    import shlex
    from contextlib import suppress

    import msgspec

    from launcher.util.units import counted, show_size, show_time

    cluster = launcher.get(name, **place)
    found, workspace = cluster.status(), None
    with suppress(launcher.AccessError):  # an ended cluster's status is known without the site
        workspace = cluster.workspace()
    if as_json:
        print_json({**msgspec.structs.asdict(found), "workspace": workspace})
        return
    live, at = found.state == "running", found.ssh and f"{found.ssh}:"
    facts = {
        "name": found.name,
        "state": f"{found.state}: {_remark(found)}".removesuffix(": "),
        "site": found.site + (f", job {found.job}" if found.job else ""),
        "created": local_time(found.created),
        "asked for": found.resources,
        "to come": found.pending and counted(found.pending, "node"),
        "attempt": found.max_restarts and f"{found.attempt} of at most {found.max_restarts + 1}",
        "idle timeout": not found.ending and found.idle_timeout and show_time(found.idle_timeout),
        "environment": found.environment,
        "command": shlex.join(found.command),
        "address": live and found.address,
        "dashboard": live and f"{found.dashboard} on {found.nodes[0].name}",
        "results": at + found.output,
        "folder": at + found.folder,
        "workspace": workspace,
    }
    print_table([fact for fact in facts.items() if fact[1]])
    if found.nodes:
        click.echo()
        rows = [
            (
                *(n.name, n.address, n.cpus, n.gpus, *map(show_size, (n.heap, n.object_store))),
                n.prefix + f"  (draining: it holds {n.holds or 'tasks'})" * n.draining,
            )
            for n in found.nodes
        ]
        print_table(rows, ("NODE", "ADDRESS", "CPUS", "GPUS", "HEAP", "OBJECTS", "STAGED AT"))
    if found.events:
        click.echo("\n" + "\n".join(found.events))
    if error := found.error():
        click.echo(f"\n{error}")


@click.command()
@name_argument
@click.option("--follow", "-f", is_flag=True, help="Go on until the cluster ends.")
@click.option("--node", metavar="NODE", help="That node's own log: staging and Ray's start.")
@click.option("--job", is_flag=True, help="What the scheduler and the job script said.")
@cluster_options
def logs(name: str | None, follow: bool, node: str | None, job: bool, **place: Any) -> None:
    """Print the command's output, during the run or after it."""
    if node and job:
        raise click.UsageError("give --node or --job, not both")
    launcher.get(name, **place).logs(node=node, job=job, follow=follow)


@click.command()
@name_argument
@click.option("--quiet", "-q", is_flag=True, help="Leave out the command's output.")
@cluster_options
def wait(name: str | None, quiet: bool, **place: Any) -> int:
    """Stream a cluster's output until it ends, and exit with its code.

    Ctrl-C leaves the cluster running.
    """
    cluster = launcher.get(name, **place)
    return cluster.wait() if quiet else cluster.wait(sys.stdout.buffer, sys.stderr.buffer)


@click.command("exec", options_metavar="[OPTIONS]")
@click.argument("words", nargs=-1, metavar="[NAME] -- COMMAND...")
@cluster_options
@click.pass_obj
def execute(command: list[str], /, words: tuple[str, ...], **place: Any) -> int:
    """Run COMMAND on a cluster's head, where a plain ray.init() finds it."""
    if not command or len(words) > 1:
        raise click.UsageError("put the command after --, as in: launcher exec -- ray status")
    return launcher.get(words[0] if words else None, **place).exec(command, stdin=0)


@click.command()
@name_argument
@click.option("--nodes", type=int, required=True, metavar="N", help="Nodes, counting the head.")
@click.option("--drain-timeout", metavar="10m", help="End nodes that are still busy after this.")
@click.option("--detach", is_flag=True, help="Return as soon as it has been asked for.")
@cluster_options
def scale(
    name: str | None, nodes: int, drain_timeout: str | None, detach: bool, **place: Any
) -> None:
    """Add nodes to a running cluster, or drain some and give them back.

    Ctrl-C ends only the waiting.
    """
    launcher.get(name, **place).scale(nodes, wait=not detach, drain_timeout=drain_timeout)


@click.command()
@click.option("--older-than", default="14d", metavar="14d", help="For artifacts: since last used.")
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
@cluster_options
@json_option
def gc(older_than: str, dry_run: bool, as_json: bool, **place: Any) -> None:
    """Clear what crashes left, and old artifacts that nothing uses. Results and logs stay."""
    from launcher.util.units import show_size

    cleared = launcher.gc(older_than=older_than, dry_run=dry_run, **place)
    if as_json:
        print_json(cleared)
        return
    print_table([(each.kind, show_size(each.size), each.name) for each in cleared])
    total = show_size(sum(each.size for each in cleared))
    done = f"{'Would free' if dry_run else 'Freed'} {total}" if cleared else "Nothing to clear"
    click.echo(done, err=True)


@click.command()
@name_argument
@click.option("--force", is_flag=True, help="Cancel the job at once, without asking the head.")
@cluster_options
def down(name: str | None, force: bool, **place: Any) -> None:
    """Stop a cluster and release its nodes. Results and logs stay."""
    ended = launcher.get(name, **place).down(force=force)
    remark = "" if ended.state == "stopped" else f" ({_remark(ended)})"
    click.echo(f"{ended.name} {ended.state}{remark}", err=True)


@click.command()
@name_argument
@click.option("--path", "paths", multiple=True, metavar="PATH", help="Only this; may be repeated.")
@click.option("--output", metavar="DIR", help="Where to put them. [results/NAME]")
@click.option("--overwrite", is_flag=True, help="Replace files here that have other contents.")
@cluster_options
def pull(
    name: str | None, paths: tuple[str, ...], output: str | None, overwrite: bool, **place: Any
) -> None:
    """Copy a cluster's results here, during the run or after it, and list the files written.

    They are the files in LAUNCHER_OUTPUT_DIR, and those written to its copy of the working folder.
    """
    for path in launcher.get(name, **place).pull(paths, output, overwrite=overwrite):
        click.echo(os.fsencode(path))


def _remark(status: Status) -> str:
    if not status.ending:
        return " ".join(status.reason.split())
    summary = status.ending.message.partition("\n")[0]
    on_node = status.ending.cause == "failure" and status.ending.node
    return f"{status.ending.node}: {summary}" if on_node else summary


COMMANDS = (ls, status, logs, wait, execute, scale, down, pull, gc)
