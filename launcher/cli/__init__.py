"""The command line: parse, call, print. Commands import what they need only when they run."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

import click

from launcher import __version__
from launcher.cli import artifacts, build, clusters, doctor, interactive, jobs, sites, up
from launcher.cli.common import Terminated, show_progress
from launcher.errors import FAILURE_CODE, LauncherError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="launcher")
def cli() -> None:
    """Build a Ray environment once, and run it on machines you don't administer."""
    show_progress()


for _module in (build, artifacts, up, clusters, interactive, jobs, sites, doctor):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def main() -> NoReturn:
    words, command = sys.argv[1:], []
    if "--" in words:
        cut = words.index("--")
        words, command = words[:cut], words[cut + 1 :]
    signal.signal(signal.SIGTERM, _terminate)
    try:
        if command and words[:1] not in (["up"], ["exec"], ["run"], ["submit"]):
            raise click.UsageError("only `up`, `exec`, `run` and `submit` take a command after --")
        code = cli.main(words or ["--help"], "launcher", standalone_mode=False, obj=command)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = FAILURE_CODE
    except (click.Abort, KeyboardInterrupt) as error:
        _complain("interrupted")
        code = 143 if isinstance(error.__cause__ or error, Terminated) else 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 141
    except LauncherError as error:
        code = _complain(str(error))
    except OSError as error:
        code = _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    sys.exit(code or 0)


def _complain(text: str) -> int:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {text}", err=True)
    return FAILURE_CODE


def _terminate(*_: object) -> NoReturn:
    raise Terminated
