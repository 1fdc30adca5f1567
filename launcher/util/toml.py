"""Reads a user's TOML file into a model, and reports the line and key of any mistake."""

from __future__ import annotations

import bisect
import datetime
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from launcher.errors import ConfigError, match_choice, suggest, validation_message
from launcher.util.files import TEXT_LIMIT, invisible_hint, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")
VERSION = 1
# These keys take a list, or a single string that stands for a list of one.
_ONE_OR_MORE = (
    "env_files",
    "extras",
    "groups",
    "libraries",
    "secrets",
    "conda",
    "channels",
    "directives",
    "resources",
    "gpu_types",
    "workers",
)
Keys = tuple[str, ...]
# Very long dotted keys are rejected first, because the parser takes quadratic time on them.
_DEEP_KEY = re.compile(r"""^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){50}""", re.M)


class _WrittenFloat(float):
    """A float that keeps its source text, because `python = 3.10` does not mean 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class TomlFile:
    """A parsed TOML file. It keeps its text, so that errors can give a line number."""

    path: Path
    text: str
    document: dict[str, Any]

    @classmethod
    def read(cls, path: Path, limit: int = TEXT_LIMIT) -> TomlFile:
        return cls.parse(path, read_text(path, limit=limit))

    @classmethod
    def parse(cls, path: Path, text: str) -> TomlFile:
        if deep := _DEEP_KEY.search(text):
            raise ConfigError(
                f"{_file_and_line(path, text, deep.start())}: a key has over 50 parts"
            )
        try:
            return cls(path, text, tomllib.loads(text, parse_float=_WrittenFloat))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            line = re.search(r"\(at line (\d+)", str(error))
            where = f"{path}:{line[1]}" if line else str(path)
            hint = invisible_hint(text) or "correct it there; text and versions go in quotes"
            raise ConfigError(f"{where}: not valid TOML: {error}", hint=hint) from None
        except ValueError:  # Python refuses to parse an integer with thousands of digits
            digits = re.search(r"[0-9_]{100}", text)
            where = _file_and_line(path, text, digits.start() if digits else 0)
            raise ConfigError(f"{where}: this number is far too large") from None

    def where(self, *words: str) -> str:
        """Returns the `file:line` of a value. `words` are its keys, and optionally a word in it."""
        position = None
        for word in words:
            line_start = self.text.rfind("\n", 0, position or 0) + 1
            position = self._end_of_word(word, line_start) or position
        return (
            str(self.path) if position is None else _file_and_line(self.path, self.text, position)
        )

    def converted(self, table: object, model: type[T], keys: Keys = ()) -> T:
        """Converts `table`, which is at `keys` in the file, to `model`. Ignores unknown keys."""
        if problem := _validation_error(table, model):
            where = self.where(*keys, *_offending_keys(table, model, problem))
            raise ConfigError(f"{where}: {problem.message}", hint=problem.hint)
        return msgspec.convert(table, model)

    def checked(self, table: object, model: type, keys: Keys = ()) -> dict[str, Any]:
        """Validates `table` against `model`, and returns it with its values coerced to fit.

        Unlike `converted`, it rejects unknown keys, so it is for launcher's own tables.
        """
        coerced: dict[str, Any] = self._coerce(table, inspect.type_info(model), keys)
        self.converted(coerced, model, keys)
        return coerced

    def _end_of_word(self, word: str, start: int) -> int:
        """Returns the end of the next whole `word` that is outside a comment, or 0 for none."""
        text = self.text
        while word and (found := text.find(word, start)) >= 0:
            start = found + len(word)
            before = text[max(found - 200, 0) : found].rpartition("\n")[2]
            if "#" not in before and not re.search(r"[\w-]", before[-1:] + text[start : start + 1]):
                return start
        return 0

    def _coerce(self, value: Any, kind: inspect.Type, keys: Keys) -> Any:
        """Coerces `nodes = "2"` to 2 and `account = 123` to "123". Rejects unknown keys."""
        if isinstance(value, dict):
            return {
                key: self._coerce(item, self._kind_of(kind, (*keys, key)), (*keys, key))
                for key, item in value.items()
            }
        if isinstance(value, int) and value.bit_length() > 64:
            raise ConfigError(f"{self.where(*keys)}: this number is far too large")
        kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
        listed = next((each for each in kinds if isinstance(each, inspect.VarTupleType)), None)
        if isinstance(value, list):
            item_kind = listed.item_type if listed else inspect.AnyType()
            return [self._coerce(item, item_kind, keys) for item in value]
        if listed and isinstance(value, str) and keys[-1] in _ONE_OR_MORE:
            return [value]
        value = _coerce_scalar(value, kinds)
        if isinstance(kind, inspect.LiteralType) and value not in kind.values:
            choices = [str(choice) for choice in kind.values if choice]
            message = f"{self.where(*keys)}: `{'.'.join(keys)}` cannot be {value!r:.80}"
            raise ConfigError(message, hint=suggest(str(value), choices))
        return value

    def _kind_of(self, table: inspect.Type, keys: Keys) -> inspect.Type:
        if isinstance(table, inspect.DictType):
            return table.value_type
        if not isinstance(table, inspect.StructType):
            return inspect.AnyType()
        fields = {field.encode_name: field.type for field in table.fields}
        if keys[-1] not in fields:
            message = f"{self.where(*keys)}: unknown key {keys[-1]!r}"
            raise ConfigError(message, hint=suggest(keys[-1], fields))
        return fields[keys[-1]]


def read_toml(path: Path, model: type) -> dict[str, Any]:
    """Reads a settings file or a site profile, and validates its version and its keys."""
    file = TomlFile.read(path)
    document = dict(file.document)
    version = file.checked({"version": document.pop("version", VERSION)}, dict)["version"]
    if version not in (VERSION, str(VERSION)):
        raise ConfigError(
            f"{path} has format version {version!r}; this launcher reads {VERSION}",
            hint="upgrade launcher",
        )
    return file.checked(document, model)


def _coerce_scalar(value: Any, kinds: Sequence[inspect.Type]) -> Any:
    allowed = {type(kind) for kind in kinds}
    if isinstance(value, datetime.time):  # to TOML, `time = 01:30:00` is a time of day
        return value.isoformat()
    if isinstance(value, _WrittenFloat):
        if inspect.StrType in allowed:
            return value.text
        return int(value) if inspect.IntType in allowed and value.is_integer() else float(value)
    if type(value) is int and inspect.StrType in allowed and inspect.IntType not in allowed:
        return str(value)
    if not isinstance(value, str) or inspect.StrType in allowed:
        return value
    if inspect.IntType in allowed and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        return int(value)
    if inspect.BoolType in allowed:
        return {"true": True, "false": False}.get(value.lower(), value)
    literals = [kind for kind in kinds if isinstance(kind, inspect.LiteralType)]
    choices = [str(choice) for literal in literals for choice in literal.values]
    return match_choice(value, choices)


def _validation_error(document: object, model: type) -> ConfigError | None:
    try:
        msgspec.convert(document, model)
    except msgspec.ValidationError as error:
        return ConfigError(validation_message(error), hint="give it a value of that kind")
    except ConfigError as error:
        return error
    return None


def _offending_keys(document: object, model: type, problem: ConfigError) -> Keys:
    """Returns the keys of the value that causes `problem`.

    A model's own checks do not say which key they failed on, so this bisects the document.
    """
    values = list(_leaf_values(document))

    def has_problem(last: int) -> bool:
        start: dict[str, Any] = {}
        for keys, value in values[: last + 1]:
            table = start
            for key in keys[:-1]:
                table = table.setdefault(key, {})
            table[keys[-1]] = value
        return str(_validation_error(start, model)) == str(problem)

    if not values or not values[0][0]:
        return ()
    return values[bisect.bisect_left(range(len(values) - 1), True, key=has_problem)][0]


def _leaf_values(value: object, keys: Keys = ()) -> Iterator[tuple[Keys, object]]:
    if not isinstance(value, dict) or not value:
        yield keys, value
        return
    for key, item in value.items():
        yield from _leaf_values(item, (*keys, key))


def _file_and_line(path: Path, text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    return f"{path}:{line}"
