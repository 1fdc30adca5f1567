"""The command line. It only parses arguments, calls the public API and prints the result."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

from launcher.cli.common import OutputClosed, Terminated
from launcher.cli.root import cli
from launcher.errors import FAILURE_CODE, LauncherError


def main() -> NoReturn:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    _reopen_closed_streams()
    exit_codes: list[int] = []
    atexit.register(_skip_finalizing, exit_codes)  # it is the first, and so is called last
    words = sys.argv[1:]
    command = []
    if "--" in words:
        cut = words.index("--")
        command = words[cut + 1 :]
        words = words[:cut]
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
    except (BrokenPipeError, OutputClosed):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 141
    except LauncherError as error:
        code = _complain(str(error))
    except OSError as error:
        code = _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    exit_codes.append(code or 0)
    sys.exit(code or 0)


def _skip_finalizing(exit_codes: list[int]) -> None:
    """A thread of rattler's that wakes while Python tears itself down crashes the process."""
    if exit_codes and "rattler" in sys.modules:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_codes[0])


def _reopen_closed_streams() -> None:
    """After `>&-`, Python has no such stream, and the next file opened would get its number."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115


def _complain(text: str) -> int:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {text}", err=True)
    return FAILURE_CODE


def _terminate(*_: object) -> NoReturn:
    raise Terminated
