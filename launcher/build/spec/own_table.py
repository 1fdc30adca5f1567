"""`[tool.launcher]`: what a Python project needs besides its Python packages."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from launcher.build.spec.environment import Line
from launcher.build.target import OLDEST_GLIBC, parse_glibc
from launcher.util.toml import TomlFile

_KEYS = ("tool", "launcher")


class _Table(msgspec.Struct):
    conda: tuple[str, ...] = ()
    channels: tuple[str, ...] = ("conda-forge",)
    glibc: str = f"2.{OLDEST_GLIBC}"


@dataclass(frozen=True)
class OwnTable:
    conda: tuple[Line, ...] = ()
    channels: tuple[str, ...] = ("conda-forge",)
    glibc: int = OLDEST_GLIBC


def own_table(file: TomlFile) -> OwnTable:
    tools = file.document.get("tool")
    given = tools.get("launcher", {}) if isinstance(tools, dict) else {}
    table = msgspec.convert(file.checked(given, _Table, _KEYS), _Table)
    return OwnTable(
        conda=tuple(Line(text, file.where(*_KEYS, "conda", text)) for text in table.conda),
        channels=table.channels,
        glibc=parse_glibc(table.glibc, file.where(*_KEYS, "glibc")),
    )


def own_table_beside(path: Path) -> OwnTable:
    """Reads the table from the pyproject.toml beside a file that cannot hold it itself."""
    pyproject = path.with_name("pyproject.toml")
    return own_table(TomlFile.read(pyproject)) if pyproject.is_file() else OwnTable()
