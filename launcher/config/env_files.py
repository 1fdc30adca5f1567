"""Reads the files of --env-file. Their values are secret, so no error shows any part of one."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from launcher.config.command import VARIABLE_NAME
from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.files import invisible_hint, read_text

_REFERENCE_WITHOUT_DEFAULT = re.compile(r"\$\{([^}:]*)\}")


def merged_variables(
    env_files: Iterable[str | Path] | None, setenv: Mapping[str, str] | None
) -> dict[str, str]:
    """Returns the variables of the files and then of `setenv`. A later one overrides an earlier."""
    return {**(_read(env_files) if env_files else {}), **(setenv or {})}


def paths_to_leave_out(env_files: Iterable[str | Path] | None) -> list[Path]:
    """Returns the real path of each file, and that of the link if it is given as one."""
    files = [paths.expand_user(file) for file in env_files or ()]
    places = (
        each for file in files for each in (file.parent.resolve() / file.name, file.resolve())
    )
    return list(dict.fromkeys(places))


def _read(env_files: Iterable[str | Path]) -> dict[str, str]:
    from dotenv import dotenv_values

    defined = set(os.environ)
    texts = [_checked_text(paths.expand_user(file), defined) for file in env_files]
    values = dotenv_values(stream=io.StringIO("\n".join(texts)))
    return {name: value or "" for name, value in values.items()}


def _checked_text(file: Path, defined: set[str]) -> str:
    """Refuses what python-dotenv would skip or leave empty. Adds the file's names to `defined`."""
    from dotenv.parser import parse_stream

    text = read_text(file)
    lines = []
    for entry in parse_stream(io.StringIO(text)):
        written, line = entry.original
        line += written.removesuffix(written.lstrip()).count("\n")  # blank lines come first
        if entry.error or (entry.key and not VARIABLE_NAME.fullmatch(entry.key)):
            hint = invisible_hint(text) or "KEY=VALUE, with a quote at both ends or at neither"
            raise ConfigError(f"{file}:{line}: this line sets no variable", hint=hint)
        is_bare_name = entry.key and entry.value is None
        if is_bare_name and entry.key not in defined:
            # A secret that has slipped onto a line of its own looks like a name.
            message = f"{file}:{line}: this name has no value, here or in your shell"
            raise ConfigError(message, hint="KEY=VALUE")
        if not defined.issuperset(_REFERENCE_WITHOUT_DEFAULT.findall(entry.value or "")):
            raise ConfigError(
                f"{file}:{line}: a ${{NAME}} in {entry.key} refers to a variable that is not set",
                hint=f"${{NAME:-DEFAULT}}; or --setenv {entry.key}, to pass on such text as it is",
            )
        if entry.key:
            defined.add(entry.key)
            lines.append(f"{entry.key}=${{{entry.key}}}" if is_bare_name else written)
    return "\n".join(lines)
