"""`usage`."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click

import launcher
from launcher.cli.command import Command
from launcher.cli.common import json_option, print_json, print_table
from launcher.cli.options import lookup_options, name_argument
from launcher.util.progress import log

_WIDEST_CHART = 40
_ROOM_FOR_TEXT = 56


@click.command(cls=Command, examples=["launcher usage", "launcher usage train/2 --html usage.html"])
@name_argument
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write one page with charts to this file instead.",
)
@json_option
@lookup_options
def usage(name: str | None, html: Path | None, as_json: bool, **place: Any) -> None:
    """Show how long a cluster waited, what it has used, and what to ask for next time.

    It works during the run and after it. NAME may also be NAME/N or a job id. It defaults to the
    only live cluster, or else the newest.
    """
    found = launcher.get(name, **place).usage()
    if html:
        page = Path(os.path.expanduser(html))  # Path's own raises on an unknown ~name
        page.write_text(found.to_html(), "utf-8", "backslashreplace")
        log.info("Wrote %s", html)
    if as_json:
        print_json(found)
    elif not html:
        _print(found)


def _print(found: launcher.Usage) -> None:
    print_table([("name", found.status.reference), *found.facts().items()])
    width = 0
    if sys.stdout.isatty() and sys.stdout.encoding.lower().startswith("utf"):
        width = min(max(shutil.get_terminal_size().columns - _ROOM_FOR_TEXT, 10), _WIDEST_CHART)
    rows = found.rows(width)
    click.echo()
    if rows:
        print_table(rows)
    else:
        click.echo("No node has reported its use.")
    if found.advice:
        click.echo()
        print_table([(line,) for line in found.advice])
