"""Parses and formats sizes and times, such as `8G` and `1h30m`."""

from __future__ import annotations

import re
import time
from fractions import Fraction

from launcher.errors import ConfigError

MIB = 1 << 20
GIB = 1 << 30
_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
_BYTES_PER_WORD = 8  # PBS also counts in words
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TIME_PART = rf"({_NUMBER}) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"
# Days, hours, minutes and seconds. Both schedulers take 00:90:00, and PBS drops milliseconds.
_CLOCKS = (
    r"([0-9]{1,4})-([0-9]{1,5})(?::([0-9]{1,5})(?::([0-9]{1,7}))?)?",
    r"(?:([0-9]{1,4}):)?([0-9]{1,5}):([0-9]{1,5}):([0-9]{1,7})(?:\.[0-9]{1,3})?",
)


def parse_size(text: str) -> int:
    """Converts a size to bytes, or raises ConfigError. As in Slurm, G, GB and GiB mean 1024**3."""
    plain = " ".join(text.lower().split())
    if match := re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])i?|(?=[bw]))([bw]?)", plain):
        scale = 1024 ** ("kmgtp".index(match[2]) + 1) if match[2] else 1
        if size := int(Fraction(match[1]) * scale * (_BYTES_PER_WORD if match[3] == "w" else 1)):
            return size
    elif re.fullmatch(r"0+", plain):
        hint = "the amount, such as 8G; to Slurm, 0 is all of a node's memory"
        raise ConfigError(f"{text!r} is not a size above zero", hint=hint)
    elif re.fullmatch(_NUMBER, plain):
        raise ConfigError(
            f"the size {text} has no unit: Slurm would read megabytes, PBS bytes",
            hint=f"{plain}M or {plain}G",
        )
    _refuse_comma("size", text, "[kmgtp]i?b?")
    raise ConfigError(f"{text!r} is not a size above zero", hint="8G or 3900M")


def parse_time(text: str) -> int:
    """Converts a time to seconds, or raises ConfigError.

    It accepts `1h30m`, `01:30:00`, and Slurm's `2-12`, `2-12:30` and `2-12:30:00`.
    """
    plain = " ".join(text.lower().split())
    seconds = 0
    if match := next(filter(None, (re.fullmatch(clock, plain) for clock in _CLOCKS)), None):
        parts = zip(match.groups("0"), _SECONDS.values(), strict=True)
        seconds = sum(int(count) * unit for count, unit in parts)
    elif re.fullmatch(f"(?:{_TIME_PART})+", plain):
        amounts = re.findall(_TIME_PART, plain)
        seconds = int(sum(Fraction(number) * _SECONDS[unit[0]] for number, unit in amounts))
    elif plain in ("0", "unlimited", "infinite"):
        hint = "a limit that the partition allows, such as 24h"
        raise ConfigError(f"{text!r} is not a finite time above zero", hint=hint)
    elif re.fullmatch(_NUMBER, plain):
        raise ConfigError(
            f"the time {text} has no unit: Slurm would read minutes, PBS seconds",
            hint=f"{plain}m or {plain}s",
        )
    elif match := re.fullmatch(r"([0-9]{1,5}):([0-9]{1,2})", plain):
        raise ConfigError(
            f"the time {text} could be hours and minutes, or minutes and seconds",
            hint=f"{match[1]}h{match[2]}m or {match[1]}m{match[2]}s",
        )
    if not seconds:
        _refuse_comma("time", text, "[dhms][a-z]*")
        raise ConfigError(f"{text!r} is not a time above zero", hint="30m, 1h30m or 01:30:00")
    return seconds


def _refuse_comma(what: str, text: str, units: str) -> None:
    if match := re.fullmatch(rf"([0-9]+),([0-9]+)\s?({units})", text.strip(), re.IGNORECASE):
        whole, part, unit = match.groups()
        raise ConfigError(
            f"the comma in the {what} {text} could mark decimals or thousands",
            hint=f"{whole}.{part}{unit} or {whole}{part}{unit}",
        )


def show_size(size: int) -> str:
    """Formats bytes as a rounded size that `parse_size` accepts, such as `1.5G`."""
    if 0 < size < MIB:
        return f"{ceil_div(size, 1024)}K"
    if size < GIB:
        return f"{round(size / MIB)}M"
    return f"{size / GIB:.1f}".removesuffix(".0") + "G"


def show_time(seconds: int) -> str:
    """Formats seconds as a time such as `1h30m`."""
    parts = zip((seconds // 3600, seconds // 60 % 60, seconds % 60), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"


def show_moment(moment: float) -> str:
    """Formats a coming time in this machine's time zone, such as `at 2027-01-05 14:30 (in 2h)`."""
    minutes = round((moment - time.time()) / 60)
    if minutes < 1:
        return "at any moment"
    clock = time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
    return f"at {clock} (in {show_time(60 * minutes)})"


def show_rounded_time(seconds: float) -> str:
    """Formats a time with at most two units, such as `45s`, `3m20s`, `2h5m` or `3d4h`."""
    whole = max(0, int(seconds))
    if whole >= _SECONDS["d"]:
        days, hours = divmod(whole // 3600, 24)
        return f"{days}d{hours}h" if hours else f"{days}d"
    return show_time(whole if whole < 3600 else whole // 60 * 60)


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, such as `1 node` or `2 nodes`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def ceil_div(amount: int, unit: int) -> int:
    """Divides `amount` by `unit`, rounding up."""
    return -(-amount // unit)
