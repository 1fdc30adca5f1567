"""Reads the TOML that users write into a model, naming the line and the key of any mistake."""

from __future__ import annotations

import datetime
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from launcher.errors import ConfigError, suggest
from launcher.files import invisible_hint, read_text

T = TypeVar("T")
VERSION = 1
_MOST_LINES = 500


def read_toml(path: Path, model: type[T]) -> dict[str, Any]:
    """The file's own keys, once they are known to fit `model`."""
    text = read_text(path)
    try:
        document: dict[str, Any] = _times_as_text(msgspec.toml.decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}", hint=invisible_hint(text)) from None
    if (version := document.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise ConfigError(
            f"{path} has format version {version!r}; this launcher reads {VERSION}",
            hint="upgrade launcher",
        )
    _check_keys(document, inspect.type_info(model), path, text)
    try:
        msgspec.convert(document, model)
    except (msgspec.ValidationError, ConfigError) as error:
        hint = error.hint if isinstance(error, ConfigError) else ""
        problem = error.message if isinstance(error, ConfigError) else str(error).replace("$.", "")
        raise ConfigError(
            f"{path}{_line_of(model, text, str(error))}: {problem}", hint=hint
        ) from None
    return document


def _times_as_text(value: Any) -> Any:
    """To TOML, `time = 01:30:00` without quotes is a time of day."""
    if isinstance(value, dict):
        return {key: _times_as_text(item) for key, item in value.items()}
    return value.isoformat() if isinstance(value, datetime.time) else value


def _line_of(model: type, text: str, problem: str) -> str:
    """The first line by which the file has this problem; a model's checks know no lines."""
    lines = text.split("\n")
    for number in range(1, min(len(lines), _MOST_LINES) + 1):
        try:
            document = _times_as_text(msgspec.toml.decode("\n".join(lines[:number])))
            document.pop("version", None)
            msgspec.convert(document, model)
        except (msgspec.MsgspecError, ConfigError) as error:
            if str(error) == problem:
                return f":{number}"
    return ""


def _check_keys(value: object, kind: inspect.Type, path: Path, text: str) -> None:
    if not isinstance(value, dict):
        return
    if isinstance(kind, inspect.DictType):
        for item in value.values():
            _check_keys(item, kind.value_type, path, text)
    elif isinstance(kind, inspect.StructType):
        fields = {field.encode_name: field.type for field in kind.fields}
        for key, item in value.items():
            if key not in fields:
                use = re.search(rf"^[^#=\n]*(?<![\w-]){re.escape(key)}(?![\w-])", text, re.M)
                line = f":{len(text[: use.end()].splitlines())}" if use else ""
                raise ConfigError(f"{path}{line}: unknown key {key!r}", hint=suggest(key, fields))
            _check_keys(item, fields[key], path, text)
