"""`setup`."""

from __future__ import annotations

from typing import Any

import click

import launcher
from launcher.cli.command import Command
from launcher.cli.options import options_of
from launcher.config.keywords import SetupOptions


@click.command(cls=Command, examples=["launcher setup --site openshift | oc apply -f -"])
@options_of(SetupOptions)
def setup(**options: Any) -> None:
    """Print what a namespace's admin must apply once, so that users with `edit` can run `up`.

    It contacts nothing and changes nothing.
    """
    click.echo(launcher.site_setup(**options), nl=False)
