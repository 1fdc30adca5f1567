"""Runs a probe as the command of a trial cluster, for `doctor --deep`, and reads its report."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import msgspec

from launcher.diagnostics.context import CheckContext
from launcher.errors import ClusterError
from launcher.state.logs import last_line
from launcher.state.model import Status
from launcher.state.store import ClusterStore

T = TypeVar("T")
# Runs whichever Python an image has.
_ANY_PYTHON = ("sh", "-c", 'exec "$(command -v python || command -v python3)" "$@"', "-")
# These options are about the user's own command.
_LEFT_OUT = ("storage", "max_restarts", "warn_before", "after")


def probe_cluster(
    context: CheckContext, probe: Path, *arguments: str, **changes: object
) -> AbstractContextManager[tuple[ClusterStore, Iterator[Status]]]:
    """Returns a trial cluster that runs the Python file `probe`, with `changes` to the options."""
    name = f"doctor-{secrets.token_hex(2)}"
    command = [*_ANY_PYTHON, "-c", probe.read_text(), *arguments]
    draft = context.draft_with(name, command, **dict.fromkeys(_LEFT_OUT), **changes)
    return context.trial_cluster(draft)


def probe_report(store: ClusterStore, last_status: Status, report_type: type[T], fix: str) -> T:
    """Returns the JSON that the probe printed last.

    Raises the cluster's own error if it failed, and ClusterError with `fix` if there is no report.
    """
    if error := last_status.error():
        raise error
    try:
        return msgspec.json.decode(last_line(store, store.attempt.stdout), type=report_type)
    except msgspec.DecodeError:
        last_error = last_line(store, store.attempt.stderr)
        message = "Ray started, and its driver failed"
        raise ClusterError(message, detail=last_error, hint=fix) from None
