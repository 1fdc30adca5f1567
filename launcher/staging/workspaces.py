"""Folders that a site lends for some days, through the hpc-workspace commands."""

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
    name: str
    path: str
    expires: str | None  # to the hour, if the site says

    def seconds_left(self) -> float | None:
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
    """The workspace on each file system that has one of this name."""
    done = _call(host, rules, rules.find, rules.name)
    if done.code and "no such workspace" not in done.complaint.lower():
        raise _failed(rules.find, done)
    return [Path(line) for line in done.text.splitlines() if line.startswith("/")]


def allocate(host: Host, rules: WorkspaceRules) -> Path:
    done = _call(host, rules, rules.allocate, rules.name, str(rules.days))
    lines = [line for line in done.text.splitlines() if line.startswith("/")]
    if done.code or not lines:
        raise _failed(rules.allocate, done)
    log.info("Allocated the workspace %s", lines[-1])
    return Path(lines[-1])


def describe(host: Host, rules: WorkspaceRules, path: Path) -> Workspace:
    left = parse_remaining(_call(host, rules, rules.list).text).get(path)
    if left is None:
        return Workspace(rules.name, str(path), None)
    expires = datetime.now(timezone.utc) + timedelta(seconds=left)
    return Workspace(rules.name, str(path), expires.isoformat(timespec="seconds"))


def announce(workspace: Workspace, rules: WorkspaceRules, walltime: int) -> None:
    log.info("Using the workspace %s", workspace)
    left = workspace.seconds_left()
    if left is None or left > walltime + _DAY:  # a day in the queue is nothing unusual
        return
    when = "before" if left < walltime else "less than a day after"
    where = ["-F", rules.filesystem] if rules.filesystem else []
    extend = " ".join([*rules.allocate, *where, "-x", rules.name, str(rules.days)])
    log.warning(
        "the workspace expires %s a job of %s would end, if it started now\n  try: %s",
        *(when, show_time(walltime), extend),
    )


def parse_remaining(listing: str) -> dict[Path, int]:
    """Seconds left for each workspace's folder, from `ws_list`."""
    remaining = {}
    for block in re.split(r"^id: ", listing, flags=re.M | re.I):
        folder = re.search(r"^\s*workspace directory\s*: (/.*?)\s*$", block, re.M)
        time = re.search(
            r"^\s*remaining time\s*: (expired|(\d+) days?,? (\d+) hours?)", block, re.M
        )
        if folder and time:
            remaining[Path(folder[1])] = int(time[2] or 0) * _DAY + int(time[3] or 0) * 3600
    return remaining


def _call(
    host: Host, rules: WorkspaceRules, command: tuple[str, ...], *words: str
) -> CommandResult:
    return host.run([*command, *(["-F", rules.filesystem] if rules.filesystem else []), *words])


def _failed(command: tuple[str, ...], done: CommandResult) -> RequestError:
    return RequestError(
        f"{command[0]} failed",
        detail=done.complaint,
        hint="--workspace with one that you have; or, in a profile of your own, "
        "other `days` under [workspace], or a `scratch` folder instead",
    )
