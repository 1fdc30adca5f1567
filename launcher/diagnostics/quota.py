"""Asks a file system's own tool for the quotas that bind a folder."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.hosts import Host

# Each answer comes after a line that says whose quota it is.
_ASK = """export LC_ALL=C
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
# Used, soft, hard and grace: for KiB, then for files. A star marks an excess, brackets a guess.
_AMOUNTS = r"\[?(\d+)\]?\*?\s+(\d+|-)\s+(\d+|-)\s+(\S+)"
_COLUMNS = re.compile(rf"(?<!\S){_AMOUNTS}\s+{_AMOUNTS} *$", re.M)
# BeeGFS counts bytes. The first row is that of the default storage pool.
_CSV = re.compile(r"^[^,\n]*,\d+,(\d+),(\d+|unlimited),(\d+),(\d+|unlimited) *$", re.M)


@dataclass(frozen=True)
class Quota:
    """A limit of 0 is none."""

    whose: str
    of_files: bool  # if not, of bytes
    used: int
    soft: int
    hard: int
    grace_is_over: bool = False

    @property
    def enforced(self) -> int:
        return self.soft if self.grace_is_over and self.soft else self.hard


def tool_for(file_system: str) -> str:
    return _TOOLS.get(file_system, "quota")


def ask(host: Host, folder: Path, mount: str, tool: str) -> str:
    return host.shell(_ASK, folder, mount, tool).text


def parse(answers: str) -> list[Quota]:
    quotas = []
    for whose, answer in re.findall(r"^@ (\w+)\n(.*?)(?=^@ |\Z)", answers, re.M | re.S):
        if row := _COLUMNS.search(answer):
            for of_files, (*amounts, grace) in enumerate((row.groups()[:4], row.groups()[4:])):
                used, soft, hard = (_number(text) * (1 if of_files else 1024) for text in amounts)
                is_over = grace in ("none", "expired") or 0 < _number(grace) < time.time()
                quotas.append(Quota(whose, bool(of_files), used, soft, hard, is_over))
        elif row := _CSV.search(answer):
            size, most_size, files, most_files = map(_number, row.groups())
            quotas += [Quota(whose, False, size, 0, most_size)]
            quotas += [Quota(whose, True, files, 0, most_files)]
    return quotas


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0
