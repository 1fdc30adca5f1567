"""Reads the disk quotas that apply to a folder, with the file system's own tool."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.hosts import Host

# Each tool's output follows a line `@ user`, `@ group` or `@ project`.
_QUERY_SCRIPT = """export LC_ALL=C
ask() { echo "@ $1"; timeout 20 "${@:2}" 2>&1; }
group=$(id -g); [ ! -g "$1" ] || group=$(stat -Lc %g "$1")
case $3 in
lfs)
  ask user lfs quota -u "$(id -u)" "$1"
  ask group lfs quota -g "$group" "$1"
  read -r project _ < <(timeout 20 lfs project -d "$1" 2>/dev/null)
  [ "${project:-0}" = 0 ] || ask project lfs quota -p "$project" "$1" ;;
beegfs-ctl)
  ask user beegfs-ctl --getquota --csv "--mount=$2" --uid "$(id -u)"
  ask group beegfs-ctl --getquota --csv "--mount=$2" --gid "$group" ;;
quota) ask user quota --verbose --no-wrap --raw-grace --filesystem-list "$2" ;;
esac"""
_TOOLS = {"lustre": "lfs", "beegfs": "beegfs-ctl", "gpfs": ""}
# The columns are used, soft, hard and grace, first for KiB and then for files. A star marks an
# exceeded limit, and brackets mark an estimate.
_AMOUNTS = r"\[?(\d+)\]?\*?\s+(\d+|-)\s+(\d+|-)\s+(\S+)"
_COLUMNS = re.compile(rf"(?<!\S){_AMOUNTS}\s+{_AMOUNTS} *$", re.M)
# BeeGFS counts bytes. The first row is that of the default storage pool.
_CSV = re.compile(r"^[^,\n]*,\d+,(\d+),(\d+|unlimited),(\d+),(\d+|unlimited) *$", re.M)


@dataclass(frozen=True)
class Quota:
    """One quota on bytes or on files.

    Attributes:
        whose: `user`, `group` or `project`.
        of_files: True if the amounts count files, and False if they count bytes.
        used: The amount in use.
        soft: The soft limit, or 0 if there is none.
        hard: The hard limit, or 0 if there is none.
        grace_is_over: Whether the soft limit has been exceeded for longer than its grace period.
    """

    whose: str
    of_files: bool
    used: int
    soft: int
    hard: int
    grace_is_over: bool = False

    @property
    def enforced(self) -> int:
        """The limit at which writes fail now, or 0 if there is none."""
        return self.soft if self.grace_is_over and self.soft else self.hard


def tool_for(file_system: str) -> str:
    """Returns the quota program for a type of file system, or an empty string if there is none."""
    return _TOOLS.get(file_system, "quota")


def ask(host: Host, folder: Path, mount: str, tool: str) -> str:
    """Runs `tool` on the host for a folder and its mount point, and returns the output."""
    return host.shell(_QUERY_SCRIPT, folder, mount, tool).text


def parse(answers: str) -> list[Quota]:
    """Returns the quotas in the output of `ask`. Output that is not recognized is skipped."""
    quotas = []
    for whose, output in re.findall(r"^@ (\w+)\n(.*?)(?=^@ |\Z)", answers, re.M | re.S):
        columns = _COLUMNS.search(output)
        csv = _CSV.search(output)
        if columns:
            quotas.append(_from_columns(whose, columns.groups()[:4], of_files=False))
            quotas.append(_from_columns(whose, columns.groups()[4:], of_files=True))
        elif csv:
            size, max_size, files, max_files = map(_number, csv.groups())
            quotas.append(Quota(whose, of_files=False, used=size, soft=0, hard=max_size))
            quotas.append(Quota(whose, of_files=True, used=files, soft=0, hard=max_files))
    return quotas


def _from_columns(whose: str, columns: tuple[str, ...], *, of_files: bool) -> Quota:
    *amounts, grace = columns
    unit = 1 if of_files else 1024
    used, soft, hard = (_number(text) * unit for text in amounts)
    grace_is_over = grace in ("none", "expired") or 0 < _number(grace) < time.time()
    return Quota(whose, of_files, used, soft, hard, grace_is_over)


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
