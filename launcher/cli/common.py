"""Options and ways of printing that several commands share."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from launcher.errors import ConfigError

Callback = Callable[..., Any]


def one_of(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


site_option = click.option(
    "--site", metavar="SITE", help="A name from `launcher sites`, or the path to a profile."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _variables(_: object, __: object, words: Sequence[str]) -> dict[str, str]:
    found = {}
    for name, given, value in (word.partition("=") for word in words):
        if not given and name not in os.environ:
            raise ConfigError(f"--setenv {name}: it is not set here", hint=f"--setenv {name}=VALUE")
        found[name] = value if given else os.environ[name]
    return found


def setenv_option(meaning: str) -> Callable[[Callback], Callback]:
    return click.option(
        "--setenv", multiple=True, callback=_variables, metavar="KEY[=VALUE]", help=meaning
    )


workspace_option = click.option("--workspace", metavar="NAME", help="By default, the profile's.")
namespace_option = click.option(
    "--namespace", metavar="NS", help="On Kubernetes; by default, your login's."
)
build_on_option = click.option(
    "--build-on",
    type=one_of("here", "site"),
    help="By default here, if Linux x86-64.",
)


def place_options(callback: Callback) -> Callback:
    """--site, --ssh and --no-ssh, which reach the command as `site` and `ssh`."""

    @site_option
    @click.option("--ssh", metavar="HOST", help="Reach the site through this host.")
    @click.option("--no-ssh", is_flag=True, help="This machine is the site's.")
    @functools.wraps(callback)
    def placed(*arguments: Any, ssh: str | None, no_ssh: bool, **options: Any) -> Any:
        if no_ssh and ssh is not None:
            raise click.UsageError("give --ssh or --no-ssh, not both")
        return callback(*arguments, ssh=False if no_ssh else ssh, **options)

    return placed


def cluster_options(callback: Callback) -> Callback:
    """All that says where to look for a cluster."""
    return place_options(namespace_option(workspace_option(callback)))


def selection_options(callback: Callback) -> Callback:
    """What a project leaves open: `python`, `extras`, `groups` and `default_groups`."""

    @click.option("--python", metavar="3.12", help="By default, the one that the project asks for.")
    @click.option(
        "--extra", "extras", multiple=True, metavar="NAME", help="Add one of the project's extras."
    )
    @click.option(
        "--group",
        "groups",
        multiple=True,
        metavar="NAME",
        help="Add a dependency group, or choose a pixi environment.",
    )
    @click.option("--no-default-groups", is_flag=True, help="Leave out groups such as `dev`.")
    @functools.wraps(callback)
    def selected(*arguments: Any, no_default_groups: bool, **options: Any) -> Any:
        return callback(*arguments, default_groups=False if no_default_groups else None, **options)

    return selected


def source_options(callback: Callback) -> Callback:
    env = click.option(
        "--env",
        metavar="ENV",
        help="A project's folder or file, a script, or a shipped name. By default, this folder.",
    )
    artifact = click.option(
        "--artifact", metavar="FILE", help="A tarball, SIF or URL; site:PATH is used in place."
    )
    return env(selection_options(artifact(build_on_option(workspace_option(callback)))))


class TakesCommand(click.Command):
    """What follows `--` reaches it as the context's object."""

    allow_extra_args = True

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            raise click.UsageError(f"put -- before the command: ... -- {' '.join(ctx.args)}", ctx)
        return super().invoke(ctx)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds just as Ctrl-C does."""


def show_progress() -> None:
    import logging

    from launcher.util import progress

    class ToStderr(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            label = click.style("warning: ", fg="yellow") * (record.levelno >= logging.WARNING)
            # Looked up now, because a progress bar puts its own stream there.
            click.echo(label + record.getMessage(), file=sys.stderr)

    progress.log.handlers = [ToStderr()]
    progress.log.setLevel(logging.INFO)
    progress.use_bars(sys.stderr.isatty())


def local_time(moment: str) -> str:
    from datetime import datetime

    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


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
