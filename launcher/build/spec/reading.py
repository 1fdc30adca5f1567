"""Reads any kind of file that can describe an environment."""

from __future__ import annotations

import re
from pathlib import Path

from launcher.build.spec.conda_yaml import read_environment
from launcher.build.spec.environment import Kind, Line, Selection, Spec, artifact_name
from launcher.build.spec.own_table import own_table_beside
from launcher.build.spec.pyproject import has_script_metadata
from launcher.build.spec.python_version import choose_python
from launcher.build.spec.requirements import PipSection
from launcher.build.spec.setup_project import SETUP_FILES, read_setup_project
from launcher.build.spec.unread import UNREAD
from launcher.errors import ConfigError
from launcher.util.files import read_text


def read_spec(path: Path, selection: Selection | None = None) -> Spec:
    """Reads a spec. `path` may also be a project's own lock, which stands for the project."""
    kind = kind_of(path)
    selection = selection or Selection()
    path = project_file(path)
    # Each reader is imported late, as its libraries take a while to load.
    if kind == "pixi":
        from launcher.build.spec.pixi import read_pixi

        return read_pixi(path, selection)
    if kind == "pylock":
        from launcher.build.spec.pylock import read_pylock

        return read_pylock(path, selection)
    if kind in ("pyproject", "script"):
        from launcher.build.spec.uv_project import read_pyproject, read_script

        return read_script(path, selection) if kind == "script" else read_pyproject(path, selection)
    if kind == "setup":
        return read_setup_project(path, selection)
    if kind == "requirements":
        return _read_requirements(path, selection)
    return read_environment(path, selection)


def kind_of(path: Path) -> Kind:
    name = path.name
    suffix = path.suffix.lower()
    if name in UNREAD or name.endswith(".conda-lock.yml"):
        hint = UNREAD.get(name, UNREAD["conda-lock.yml"])
        raise ConfigError(f"launcher does not read {path}", hint=hint)
    if name in SETUP_FILES:
        return "setup"
    if name in ("pixi.toml", "pixi.lock"):
        return "pixi"
    if name == "pyproject.toml":
        uses_pixi = is_pixi_project(path) and not path.with_name("uv.lock").exists()
        return "pixi" if uses_pixi else "pyproject"
    if name in ("uv.lock", "poetry.lock"):
        return "pyproject"
    if re.fullmatch(r"pylock(\.[^.]+)?\.toml", name):
        return "pylock"
    if suffix in (".yaml", ".yml"):
        return "conda"
    if name.endswith((".py", ".py.lock")) or has_script_metadata(path):
        return "script"
    if re.search(r"(?m)^[\"']?dependencies[\"']?\s*:", read_text(path)):
        return "conda"
    if suffix in (".toml", ".lock"):
        raise ConfigError(
            f"launcher does not read {path}",
            hint="the project's pyproject.toml; or export a pylock.toml or a requirements.txt",
        )
    return "requirements" if suffix in (".txt", ".in") else "conda"


def project_file(path: Path) -> Path:
    if path.name == "pixi.lock" and path.with_name("pixi.toml").exists():
        return path.with_name("pixi.toml")
    if path.name in ("pixi.lock", "uv.lock", "poetry.lock"):
        return path.with_name("pyproject.toml")
    return path.with_suffix("") if path.name.endswith(".py.lock") else path


def is_pixi_project(pyproject: Path) -> bool:
    text = read_text(pyproject, "replace")
    return bool(re.search(r"(?m)^[ \t]*\[tool\.pixi\.(workspace|project)\]", text))


def _read_requirements(path: Path, selection: Selection) -> Spec:
    section = PipSection(path.parent)
    section.include(path, str(path))
    if not section.requirements and not section.direct:
        raise ConfigError(f"{path} lists no requirements", hint="add the line `ray[default]`")
    own = own_table_beside(path)
    python = choose_python(selection, Line("", str(path)), [path.parent])
    return Spec(
        path=path,
        name=artifact_name("", path),
        channels=own.channels,
        conda=(python, *own.conda),
        pip=section,
        variables={},
        kind="requirements",
        selection=selection,
        glibc=own.glibc,
    )
