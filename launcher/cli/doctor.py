"""`doctor`."""

from __future__ import annotations

from typing import Any

import click

import launcher
from launcher.cli.command import TakesCommand
from launcher.cli.common import json_option, print_json
from launcher.cli.options import options_of
from launcher.config.keywords import DoctorOptions
from launcher.errors import FAILURE_CODE

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command(cls=TakesCommand, examples=["launcher doctor --site slurm --gpus 1 --deep"])
@click.option("--deep", is_flag=True, help="Also check the compute nodes, with a short job.")
@json_option
@options_of(DoctorOptions)
@click.pass_obj
def doctor(command: list[str], /, as_json: bool, **options: Any) -> int:
    """Check a site for problems that would stop `up` with these options, and say how to fix them.

    With a COMMAND, it also checks that the nodes would get the files that it names.
    It exits with 125 if a check fails. It builds nothing and leaves nothing behind, except that
    --deep needs an environment with PyTorch or CuPy at the site, to time an all-reduce.
    """
    checks = launcher.doctor(command, on_check=None if as_json else _print, **options)
    if as_json:
        print_json(checks)
    return FAILURE_CODE if any(check.state == "failed" for check in checks) else 0


def _print(check: launcher.Check) -> None:
    state = click.style(f"{check.state:7}", fg=_COLOURS[check.state])
    fix = check.fix and f"  {click.style('try:', bold=True)} {check.fix}"
    click.echo(f"{state}  {check.name:11}  {check.seen}{fix}".encode(errors="replace").decode())
