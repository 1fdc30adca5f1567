"""Sizes and times as people type them."""

from __future__ import annotations

import re
from fractions import Fraction

from launcher.errors import ConfigError

MIB = 1 << 20
GIB = 1 << 30
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TIME_PART = rf"({_NUMBER}) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"


def parse_size(text: str) -> int:
    """Bytes. As in Slurm and PBS, G, GB and GiB all mean 1024**3."""
    match = re.fullmatch(rf"({_NUMBER}) ?([kmgt])(?:i?b|i)?", text.strip().lower())
    if match:
        size = int(Fraction(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))
        if size:
            return size
    elif re.fullmatch(_NUMBER, text.strip()):
        raise ConfigError(
            f"the size {text} has no unit: Slurm would read megabytes, PBS bytes",
            hint=f"{text}M or {text}G",
        )
    raise ConfigError(f"{text!r} is not a size above zero", hint="8G or 3900M")


def parse_time(text: str) -> int:
    """Seconds, from `1h30m`, `01:30:00` or `2-00:00:00`."""
    plain = text.strip().lower()
    seconds = 0
    if match := re.fullmatch(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5]?[0-9]):([0-5]?[0-9])", plain):
        parts = zip(match.groups("0"), _SECONDS.values(), strict=True)
        seconds = sum(int(count) * unit for count, unit in parts)
    elif re.fullmatch(f"(?:{_TIME_PART})+", plain):
        seconds = int(sum(Fraction(n) * _SECONDS[u[0]] for n, u in re.findall(_TIME_PART, plain)))
    elif re.fullmatch(_NUMBER, plain):
        raise ConfigError(
            f"the time {text} has no unit: Slurm would read minutes, PBS seconds",
            hint=f"{plain}m or {plain}s",
        )
    elif match := re.fullmatch(r"([0-9]{1,5}):([0-9]{2})", plain):
        raise ConfigError(
            f"the time {text} could be hours and minutes, or minutes and seconds",
            hint=f"{match[1]}h{match[2]}m or {match[1]}m{match[2]}s",
        )
    if not seconds:
        raise ConfigError(f"{text!r} is not a time above zero", hint="30m, 1h30m or 01:30:00")
    return seconds


def show_size(size: int) -> str:
    """Rounded for reading, in the units that `parse_size` takes."""
    if 0 < size < MIB:
        return f"{-(-size // 1024)}K"
    if size < GIB:
        return f"{round(size / MIB)}M"
    return f"{size / GIB:.1f}".removesuffix(".0") + "G"


def show_time(seconds: int) -> str:
    parts = zip((seconds // 3600, seconds // 60 % 60, seconds % 60), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
