"""Hands values to the shell scripts, so that text stays text."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path

from launcher.config.capabilities import ShellValue


def shell_settings(**values: ShellValue) -> str:
    """Returns bash code that assigns these values. A sequence or a mapping becomes an array."""
    lines = []
    for name, value in values.items():
        if isinstance(value, str | int | Path):
            lines.append(f"{name}={shlex.quote(str(value))}\n")
        elif isinstance(value, Mapping):
            pairs = (f"[{shlex.quote(key)}]={shlex.quote(each)}" for key, each in value.items())
            lines.append(f"declare -gA {name}=({' '.join(pairs)})\n")
        else:
            lines.append(f"{name}=({shlex.join(value)})\n")
    return "".join(lines)
