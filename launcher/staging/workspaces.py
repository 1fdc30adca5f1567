"""Finds and allocates workspaces, which are expiring scratch folders, with hpc-workspace."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec

from launcher.errors import RequestError
from launcher.hosts import CommandResult, Host
from launcher.sites.model import WorkspaceRules
from launcher.util.progress import log
from launcher.util.units import counted, show_time

_DAY = 86400


class Workspace(msgspec.Struct, frozen=True):
    """A scratch folder that a site deletes when it expires.

    Attributes:
        name: The workspace's name, as `ws_list` shows it.
        path: Its folder at the site.
        expires: Its expiry time in ISO 8601 format, accurate to an hour, or None if the site does
            not report one.
    """

    name: str
    path: str
    expires: str | None

    def seconds_left(self) -> float | None:
        """Computes the time until the workspace expires.

        Returns:
            The seconds left, which are negative after the expiry, or None if it is not known.
        """
        if not self.expires:
            return None
        return (datetime.fromisoformat(self.expires) - datetime.now(timezone.utc)).total_seconds()

    def __str__(self) -> str:
        left = self.seconds_left()
        if left is None or not self.expires:
            return f"{self.name}, whose expiry is not known"
        if left <= 0:
            return f"{self.name}, which expires within the hour or has expired"
        hours = round(left / 3600)
        span = counted(hours // 24, "day") if hours >= 48 else counted(hours, "hour")
        day = datetime.fromisoformat(self.expires).astimezone()
        return f"{self.name}, which expires in {span} ({day:%Y-%m-%d})"


def find(host: Host, rules: WorkspaceRules) -> list[Path]:
    """Returns the folder of the workspace on each file system that has one of this name."""
    result = _run(host, rules, rules.find, rules.name)
    if result.code and "no such workspace" not in result.error_text.lower():
        raise _command_error(rules.find, result)
    return [Path(line) for line in result.text.splitlines() if line.startswith("/")]


def allocate(host: Host, rules: WorkspaceRules) -> Path:
    """Allocates the workspace, and returns its folder. Raises RequestError on failure."""
    result = _run(host, rules, rules.allocate, rules.name, str(rules.days))
    lines = [line for line in result.text.splitlines() if line.startswith("/")]
    if result.code or not lines:
        raise _command_error(rules.allocate, result)
    log.info("Allocated the workspace %s", lines[-1])
    return Path(lines[-1])


def describe(host: Host, rules: WorkspaceRules, path: Path) -> Workspace:
    """Returns the workspace at `path`, with its expiry if the site lists it."""
    left = parse_remaining(_run(host, rules, rules.list).text).get(path)
    if left is None:
        return Workspace(rules.name, str(path), None)
    expires = datetime.now(timezone.utc) + timedelta(seconds=left)
    return Workspace(rules.name, str(path), expires.isoformat(timespec="seconds"))


def announce(workspace: Workspace, rules: WorkspaceRules, walltime: int) -> None:
    """Logs which workspace is used, and warns if it may expire before the job ends."""
    log.info("Using the workspace %s", workspace)
    left = workspace.seconds_left()
    if left is None or left > walltime + _DAY:  # a day in the queue is nothing unusual
        return
    when = "before" if left < walltime else "less than a day after"
    extend = " ".join(
        [*rules.allocate, *_filesystem_option(rules), "-x", rules.name, str(rules.days)]
    )
    log.warning(
        "the workspace expires %s a job of %s would end, if it started now\n  try: %s",
        when,
        show_time(walltime),
        extend,
    )


def parse_remaining(listing: str) -> dict[Path, int]:
    """Returns the seconds left for each workspace folder in the output of `ws_list`."""
    remaining = {}
    for block in re.split(r"^id: ", listing, flags=re.M | re.I):
        folder = re.search(r"^\s*workspace directory\s*: (/.*?)\s*$", block, re.M)
        time = re.search(
            r"^\s*remaining time\s*: (expired|(\d+) days?,? (\d+) hours?)", block, re.M
        )
        if folder and time:
            remaining[Path(folder[1])] = int(time[2] or 0) * _DAY + int(time[3] or 0) * 3600
    return remaining


def _run(host: Host, rules: WorkspaceRules, command: tuple[str, ...], *words: str) -> CommandResult:
    return host.run([*command, *_filesystem_option(rules), *words])


def _filesystem_option(rules: WorkspaceRules) -> list[str]:
    return ["-F", rules.filesystem] if rules.filesystem else []


def _command_error(command: tuple[str, ...], result: CommandResult) -> RequestError:
    return RequestError(
        f"{command[0]} failed",
        detail=result.error_text,
        hint="--workspace with one that you have; or, in a profile of your own, "
        "other `days` under [workspace], or a `scratch` folder instead",
    )
