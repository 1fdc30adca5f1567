"""The commands that work inside a running cluster: `exec`, `update`, `shell` and the like."""

from __future__ import annotations

import html
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import launcher
from launcher.cli import completion
from launcher.cli.browser import no_browser_option, offer_link, port_option, stay_until_end
from launcher.cli.command import Command
from launcher.cli.options import (
    flag_for,
    live_name_argument,
    lookup_options,
    name_and_command_argument,
    sync_option,
)
from launcher.util.progress import log

_node_option = click.option(
    "--node", metavar="NODE", help="The node, as `launcher status` names it. Default: the head."
)


@click.command(
    "exec",
    cls=Command,
    examples=["launcher exec -- ray status", "launcher exec dev --node n2 -t -- top"],
)
@name_and_command_argument
@_node_option
@click.option(
    "--tty", "-t", is_flag=True, help="Give the command a terminal, as pdb and IPython need."
)
@sync_option
@lookup_options
@click.pass_obj
def execute(
    command: list[str],
    /,
    words: tuple[str, ...],
    node: str | None,
    tty: bool,
    sync: bool,
    **place: Any,
) -> int:
    """Run COMMAND on a node of a cluster, where a plain ray.init() connects to the cluster.

    NAME defaults to the only live cluster. The command gets your input, and its exit code is
    this one's.
    """
    if not command or len(words) > 1:
        raise click.UsageError("put the command after --, as in: launcher exec -- ray status")
    cluster = launcher.get(words[0] if words else None, **place)
    return cluster.exec(command, stdin=0, node=node, tty=tty, sync=sync)


@click.command(cls=Command, examples=["launcher shell", "launcher shell dev --node n2"])
@live_name_argument
@_node_option
@sync_option
@lookup_options
def shell(name: str | None, node: str | None, sync: bool, **place: Any) -> int:
    """Open bash on a node of a cluster, in the cluster's environment.

    NAME defaults to the only live cluster. Leaving the shell ends what was started in it, and
    leaves the cluster running.
    """
    return launcher.get(name, **place).shell(node=node, sync=sync)


@click.command(
    cls=Command, examples=["launcher forward 6006", "launcher forward dev 8000:9000 8001 --node n2"]
)
@click.argument(
    "words",
    nargs=-1,
    metavar="[NAME] PORT[:LOCAL_PORT]...",
    shell_complete=completion.live_clusters,
)
@_node_option
@lookup_options
def forward(words: tuple[str, ...], node: str | None, **place: Any) -> None:
    """Bring ports of a node to this machine's loopback address, and print their addresses.

    LOCAL_PORT defaults to PORT, or to a free port if that is taken. NAME defaults to the only live
    cluster, and a number is always read as a port. The ports stay until Ctrl-C, which leaves the
    cluster running.
    """
    name = words[0] if words and not re.fullmatch(r"\d+|.*:.*", words[0]) else None
    pairs = [parse_ports(word) for word in (words[1:] if name else words)]
    if not pairs:
        raise click.UsageError("name a port, as in: launcher forward 6006")
    cluster = launcher.get(name, **place)
    with ExitStack() as stack:
        opened = [stack.enter_context(cluster.forward(*pair, node=node)) for pair in pairs]
        for each in opened:
            click.echo(f"{each.url} -> {each.node}:{each.remote_port}")
        log.info("The ports stay until Ctrl-C")
        stay_until_end(cluster)


@click.command(cls=Command, examples=["launcher jupyter", "launcher jupyter dev --port 8888"])
@live_name_argument
@port_option
@no_browser_option
@sync_option
@lookup_options
def jupyter(name: str | None, port: int, no_browser: bool, sync: bool, **place: Any) -> None:
    """Start JupyterLab on a cluster's head, and print a link that opens it.

    NAME defaults to the only live cluster. Ctrl-C closes the link, and leaves JupyterLab and its
    kernels running for the next `launcher jupyter`.
    """
    cluster = launcher.get(name, **place)
    with cluster.jupyter(port, sync=sync) as lab, tempfile.TemporaryDirectory() as folder:

        def redirect() -> str:
            # Other users can read a browser's command line, so the token is in a private file.
            file = Path(folder, "jupyter.html")
            file.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(lab.link)}">')
            return file.as_uri()

        offer_link(lab.link, lab.port, None if no_browser else redirect)
        stay_until_end(cluster)


@click.command(
    cls=Command,
    examples=[
        "launcher update",
        "launcher update dev --watch",
        "launcher update dev --input data",
        "launcher update train",
    ],
)
@live_name_argument
@click.option("--watch", is_flag=True, help="Go on sending each change, until Ctrl-C.")
@click.option(
    "--restart",
    is_flag=True,
    help="If the packages have changed, start Ray again even though that ends jobs, actors, "
    "kernels and terminals.",
)
@flag_for("inputs")
@flag_for("local_inputs")
@lookup_options
def update(
    name: str | None,
    watch: bool,
    restart: bool,
    inputs: tuple[str, ...],
    local_inputs: tuple[str, ...],
    **place: Any,
) -> None:
    """Send a cluster the code, packages and inputs that have changed in the folder that started it.

    NAME defaults to the only live cluster. If it names a queued job, that job's code and
    environment are replaced, and it keeps its place.
    """
    cluster = launcher.get(name, **place)
    is_named = name is not None
    if not cluster.update(
        restart=restart, watch=watch, queued=is_named, inputs=inputs, local_inputs=local_inputs
    ):
        log.info("%s is up to date", cluster.name)


def parse_ports(word: str) -> tuple[int, int | None]:
    """Reads PORT or PORT:LOCAL_PORT."""
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", word)
    if not match:
        raise click.UsageError(
            f"{word!r:.40} is not PORT or PORT:LOCAL_PORT; a node goes in --node"
        )
    return int(match[1]), None if match[2] is None else int(match[2])
