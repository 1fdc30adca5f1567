"""`doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from launcher.cli.common import cluster_options, json_option, print_json, selection_options
from launcher.cli.up import up
from launcher.errors import FAILURE_CODE

if TYPE_CHECKING:
    from launcher.diagnostics.checklist import Check

_AS_FOR_UP = (
    *("env", "artifact", "format", "nodes", "cpus", "gpus", "memory", "time", "account"),
    *("partition", "image", "registry", "context", "size"),
)
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command(params=[option for option in up.params if option.name in _AS_FOR_UP])
@click.option("--deep", is_flag=True, help="Also check the nodes, with a short job.")
@selection_options
@cluster_options
@json_option
def doctor(as_json: bool, **options: Any) -> int:
    """Check a site for what would stop `up` with these options, and say how to fix it.

    It builds nothing and leaves nothing. It exits 125 if a check fails.
    """
    import launcher

    checks = launcher.doctor(on_check=None if as_json else _print, **options)
    if as_json:
        print_json(checks)
    return FAILURE_CODE if any(check.state == "failed" for check in checks) else 0


def _print(check: Check) -> None:
    state = click.style(f"{check.state:7}", fg=_COLOURS[check.state])
    fix = check.fix and f"  {click.style('try:', bold=True)} {check.fix}"
    click.echo(f"{state}  {check.name:11}  {check.seen}{fix}".encode(errors="replace").decode())


COMMANDS = (doctor,)
