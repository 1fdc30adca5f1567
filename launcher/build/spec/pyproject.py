"""The parts of a pyproject.toml that launcher must know itself. uv reads the whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launcher.build.spec.environment import Line
from launcher.build.spec.requirements import parse_requirement
from launcher.errors import ConfigError, suggest
from launcher.util.files import read_text
from launcher.util.toml import TomlFile

_SCRIPT_START = re.compile(r"(?m)^# /// script[ \t]*$")


class Project(msgspec.Struct, rename="kebab"):
    name: str = ""
    version: str = ""
    requires_python: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    dynamic: list[str] = []


class BuildSystem(msgspec.Struct):
    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools>=40.8.0"])


class Tables(msgspec.Struct, rename="kebab"):
    project: Project | None = None
    build_system: BuildSystem | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: dict[str, Any] = {}


@dataclass(frozen=True)
class Pyproject:
    file: TomlFile
    tables: Tables

    @classmethod
    def read(cls, path: Path) -> Pyproject:
        file = TomlFile.read(path)
        return cls(file, file.converted(file.document, Tables))

    @classmethod
    def of_script(cls, path: Path) -> Pyproject:
        """Reads a script's inline metadata (PEP 723) as if it were a [project] table."""
        file = TomlFile.parse(path, _metadata_of(path))
        project = file.converted(file.document, Project)
        tool = file.converted(file.document.get("tool", {}), dict[str, Any], ("tool",))
        return cls(file, Tables(project=project, tool=tool))

    @property
    def folder(self) -> Path:
        return self.file.path.parent

    @property
    def project(self) -> Project:
        return self.tables.project or Project()

    @property
    def requires_python(self) -> Line:
        return Line(self.project.requires_python, self.file.where("requires-python"))

    @property
    def has_dynamic_dependencies(self) -> bool:
        """Whether its dependencies are known only to its build tools."""
        if self.tables.project:
            return "dependencies" in self.project.dynamic
        return bool(self.tables.build_system) or (self.folder / "setup.py").is_file()

    @property
    def extras(self) -> dict[str, list[str]]:
        listed = self.project.optional_dependencies
        return {canonicalize_name(name): texts for name, texts in listed.items()}

    @property
    def groups(self) -> list[str]:
        return [canonicalize_name(name) for name in self.tables.dependency_groups]

    @property
    def declared(self) -> object:
        """The tables that affect a lock."""
        tables = msgspec.structs.replace(self.tables, tool={})
        return [msgspec.to_builtins(tables), plain(self.tables.tool.get("uv"))]

    def requirements(self, extras: Iterable[str] = (), groups: Iterable[str] = ()) -> list[Line]:
        """Returns the requirements with these extras and groups, and any extras that they name."""
        lines = self.lines(self.project.dependencies, "dependencies")
        for group in set(groups) & set(self.groups):
            lines += self.lines(self._group(group), "dependency-groups")
        left = self.extras
        wanted = set(extras)
        while chosen := (wanted | self._own_extras(lines)) & left.keys():
            for extra in sorted(chosen):
                lines += self.lines(left.pop(extra), "optional-dependencies")
        return lines

    def lines(self, texts: Sequence[str], key: str) -> list[Line]:
        if len(texts) > 2000:
            raise ConfigError(f"{self.file.where(key)}: over the limit of 2,000 requirements")
        places = [self.file.where(key, text.strip()) for text in texts]
        return [Line(parse_requirement(t, p), p) for t, p in zip(texts, places, strict=True)]

    def _own_extras(self, lines: Sequence[Line]) -> set[str]:
        own_name = canonicalize_name(self.project.name)
        own = [Requirement(line.text) for line in lines if name_in(line) == own_name]
        return {canonicalize_name(extra) for requirement in own for extra in requirement.extras}

    def _group(self, name: str) -> Sequence[str]:
        try:
            return resolve_dependency_groups(self.tables.dependency_groups, name)
        except Exception as error:  # the class of a group of errors depends on the Python
            detail = "\n".join(map(str, getattr(error, "exceptions", [error])))
            where = self.file.where("dependency-groups", name)
            message = f"{where}: the group {name} cannot be read"
            raise ConfigError(message, detail=detail, hint="correct it there") from None


def name_in(line: Line) -> str:
    """Returns the normalized name of the package in a requirement."""
    return canonicalize_name(re.split(r"[^\w.-]", line.text, maxsplit=1)[0])


def require_known(kind: str, chosen: Iterable[str], known: Sequence[str], path: Path) -> None:
    for name in chosen:
        if name not in known:
            hint = suggest(name, known) if known else f"leave out --{kind}"
            raise ConfigError(f"{path} has no {kind} {name!r}", hint=hint)


def plain(table: object) -> Any:
    """Returns a TOML table with its dates as text, so that any encoder accepts it."""
    return json.loads(json.dumps(table, default=str))


def has_script_metadata(path: Path) -> bool:
    try:
        return bool(_SCRIPT_START.search(read_text(path, "replace")))
    except ConfigError:
        return False


def _metadata_of(path: Path) -> str:
    """Extracts the TOML from a script's comment, padded so that line numbers stay the same."""
    text = read_text(path, "replace")
    if not (start := _SCRIPT_START.search(text)):
        raise ConfigError(
            f"{path} has no `# /// script` block to list what it needs",
            hint=f"uv add --script {path.name} 'ray[default]'",
        )
    above = text.count("\n", 0, start.end()) + 1
    lines = [""] * above
    for line in text[start.end() + 1 :].split("\n"):
        if line.rstrip() == "# ///":
            return "\n".join(lines)
        if not line.startswith("#"):
            break
        lines.append(line[1:].removeprefix(" "))
    hint = "begin each of its lines with #, and end it with the line `# ///`"
    raise ConfigError(f"{path}:{above}: the `# /// script` block does not end", hint=hint)
