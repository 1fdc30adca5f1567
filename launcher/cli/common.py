"""How commands print. `launcher --help` loads this, so slow imports are inside the functions."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import msgspec

    from launcher import Cluster

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds just as Ctrl-C does."""


class OutputClosed(Exception):
    """The program that was reading this one's output has ended."""


def ask_about_owner(cluster: Cluster, verb: str, is_confirmed: bool) -> None:
    """Asks before another user's live cluster is changed. Without a yes, the change is refused."""
    from launcher.errors import AccessError

    try:
        owner = cluster.other_owner
    except AccessError:  # the change itself says so
        return
    if not owner or cluster.status().ending:
        return
    question = f"{cluster.reference} belongs to {owner}. {verb} it?"
    if is_confirmed or (sys.stdin.isatty() and click.confirm(question, err=True)):
        cluster.confirm_owner(owner)


def stream_until_end(cluster: Cluster) -> int:
    """Copies the command's output to this process's, and returns its exit code."""
    try:
        return cluster.wait(sys.stdout.buffer, sys.stderr.buffer)
    except BrokenPipeError:
        name = cluster.reference
        hint = f"`launcher wait {name}` follows it again, and `launcher down {name}` stops it"
        click.echo(f"The output was closed, which does not stop {name}: {hint}", err=True)
        raise


def show_progress() -> None:
    import logging

    from launcher.util import progress

    class ToStderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            label = (
                click.style("warning: ", fg="yellow") if record.levelno >= logging.WARNING else ""
            )
            # Looked up now, because a progress bar puts its own stream there.
            click.echo(label + record.getMessage(), file=sys.stderr)

    progress.log.handlers = [ToStderr()]
    progress.log.setLevel(logging.INFO)
    progress.use_bars(sys.stderr.isatty())


def local_time(moment: str) -> str:
    from datetime import datetime

    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def write_examples(formatter: click.HelpFormatter, examples: Sequence[str]) -> None:
    """Ends a help text with command lines, which are never wrapped."""
    with formatter.section("Examples" if len(examples) > 1 else "Example"):
        for example in examples:
            formatter.write(f"  {example}\n")


def fields_of(value: msgspec.Struct) -> dict[str, Any]:
    """Returns the JSON object of `value`, for a command that adds keys of its own."""
    import msgspec

    return dict(msgspec.to_builtins(value))


def print_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(
    rows: Sequence[Sequence[object]], header: Sequence[str] = (), err: bool = False
) -> None:
    """Plain columns, never wrapped or cut, so that they also suit grep and awk.

    A control character in a cell is written out as an escape.
    """
    from launcher.util.text import printable

    cells = [
        [printable(str(cell)) for cell in row] for row in ([header, *rows] if header else rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        line = line.rstrip()
        click.secho(line, bold=(bool(header) and number == 0) or None, err=err)
