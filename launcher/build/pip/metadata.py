"""Hashes what decides an editable project's name, version, dependencies and build tools."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from launcher.errors import ConfigError
from launcher.util.files import read_text

_SETUP_FILES = ("setup.py", "setup.cfg")
# These two often read their dependencies from such a file.
_REQUIREMENTS = ("requirements*.txt", "requirements*.in", "requirements/*.txt")
_BUILD_TOOLS = (
    "flit",
    "hatch",
    "maturin",
    "meson-python",
    "pdm",
    "poetry",
    "scikit-build",
    "setuptools",
    "setuptools_scm",
    "uv",
)


def metadata_hash(folder: Path) -> str:
    """Comments in pyproject.toml do not count, nor do the settings of linters and the like."""
    document = _pyproject(folder)
    tools = document.get("tool", {})
    tables = [document.get("project"), document.get("build-system")]
    tables += [tools.get(name) for name in _BUILD_TOOLS]
    files = {path for name in _SETUP_FILES for path in folder.glob(name)}
    if files:
        files.update(path for name in _REQUIREMENTS for path in folder.glob(name))
    files.update(folder / name for name in _dependency_files(tools))
    texts = {
        path.relative_to(folder).as_posix(): read_text(path, "surrogateescape")
        for path in files
        if path.is_file()
    }
    return hashlib.sha256(
        json.dumps([tables, texts], sort_keys=True, default=str).encode()
    ).hexdigest()


def stated_name(folder: Path) -> str:
    """Returns the name in a project's pyproject.toml, or "" if that gives none."""
    return str(_pyproject(folder).get("project", {}).get("name", ""))


def _pyproject(folder: Path) -> dict[str, dict[str, Any]]:
    file = folder / "pyproject.toml"
    if not file.is_file():
        return {}
    try:
        document = msgspec.toml.decode(read_text(file))
    except msgspec.DecodeError as error:
        raise ConfigError(f"{file} is not valid TOML", detail=str(error)) from None
    return {name: table for name, table in document.items() if isinstance(table, dict)}


def _dependency_files(table: object, is_about_dependencies: bool = False) -> list[str]:
    """Returns the files that a build tool's settings name as lists of dependencies."""
    if not isinstance(table, dict):
        return []
    names: list[str] = []
    for key, value in table.items():
        if is_about_dependencies and key in ("file", "files") and isinstance(value, str | list):
            names += [value] if isinstance(value, str) else map(str, value)
        elif isinstance(value, dict):
            is_about = is_about_dependencies or "dependencies" in key or "requirements" in key
            names += _dependency_files(value, is_about)
    return [name for name in names if not name.startswith("/")]
