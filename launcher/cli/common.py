"""Options and ways of printing that several commands share."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

site_option = click.option(
    "--site", metavar="SITE", help="A name from `launcher sites`, or the path to a profile."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds just as Ctrl-C does."""


def show_progress() -> None:
    import logging

    from launcher import progress

    class ToStderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            label = click.style("warning: ", fg="yellow") * (record.levelno >= logging.WARNING)
            # Looked up now, because a progress bar puts its own stream there.
            click.echo(label + record.getMessage(), file=sys.stderr)

    progress.log.handlers = [ToStderr()]
    progress.log.setLevel(logging.INFO)
    progress.use_bars(sys.stderr.isatty())


def print_json(value: object) -> None:
    import json

    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(rows: Sequence[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Plain columns, never wrapped or cut, so that they also suit grep and awk."""
    cells = [[str(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        line = line.rstrip().encode(errors="replace").decode()
        click.secho(line, bold=(bool(header) and number == 0) or None)
