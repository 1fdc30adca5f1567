"""Writes hints on what to add to a spec, in the syntax of its kind of file."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence

from launcher.build.spec.environment import Line, Spec
from launcher.build.spec.pins import has_ray


def add_conda(spec: Spec | None, packages: Sequence[str]) -> str:
    if not spec:
        return f"conda install -c conda-forge {' '.join(packages)}"
    if spec.kind == "pixi":
        return f"pixi add {' '.join(packages)}"
    if spec.kind == "conda":
        lines = " and ".join(f"`- {name}`" for name in packages)
        return f"add {lines} under `dependencies:` in {spec.path.name}"
    return _in_own_table(spec, f"conda = {json.dumps(list(packages))}")


def add_pip(spec: Spec, requirement: str) -> str:
    quoted = shlex.quote(requirement)
    if spec.kind == "conda":
        return f"add the line `- {requirement}` under `- pip:`"
    if spec.kind == "requirements":
        return f"add the line `{requirement}`"
    if spec.kind == "pixi":
        return f"pixi add --pypi {quoted}"
    if spec.kind == "script":
        return f"uv add --script {shlex.quote(spec.path.name)} {quoted}"
    if spec.kind == "pylock":
        return f"add {requirement} to the project, and make {spec.path.name} again"
    if spec.kind == "setup":
        return f'add "{requirement}" to `install_requires` in {spec.path.name}'
    if spec.project_lock:
        return f"{spec.project_lock.tool} add {quoted}"
    return f'add "{requirement}" to `dependencies` under [project]'


def raise_glibc(spec: Spec, glibc: int) -> str:
    version = f"2.{glibc}"
    in_file = (
        add_conda(spec, [f"__glibc>={version}"])
        if spec.kind == "conda"
        else _in_own_table(spec, f'glibc = "{version}"')
    )
    return f'{in_file}, or `glibc = "{version}"` to the site profile'


def ray_lines(spec: Spec) -> list[Line]:
    """Returns the lines that ask pip for Ray."""
    return [line for line in spec.pip_lines if re.match(r"(?i)ray(?![\w.-])", line.text)]


def conda_ray_lines(spec: Spec) -> list[Line]:
    return [line for line in spec.conda if re.match(r"(.*::)?ray(-\w+)?(?![\w.-])", line.text)]


def lists_ray(spec: Spec) -> bool:
    """Returns whether the spec needs Ray, as far as that is known without solving."""
    lock = spec.project_lock
    if lock and (has_ray(lock.pins) or any(package.name == "ray-core" for package in lock.conda)):
        return True
    is_wheel = any(re.search(r"(^|/)ray-\d[^/]*\.whl", each.location) for each in spec.pip.direct)
    return bool(ray_lines(spec) or conda_ray_lines(spec)) or (is_wheel and not spec.uv_project)


def _in_own_table(spec: Spec, line: str) -> str:
    file = spec.path.name if spec.kind == "script" else "pyproject.toml"
    return f"add `{line}` under [tool.launcher] in {file}"
