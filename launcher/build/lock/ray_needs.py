"""What an environment's Ray must be, said with the line to change."""

from __future__ import annotations

import re

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from launcher.build.lock.lockfile import DEFAULT_EXTRA
from launcher.build.spec.environment import Line, Spec
from launcher.errors import BuildError
from launcher.progress import log

OLDEST_RAY = "2.47"
_NEWER = f"ray[default]>={OLDEST_RAY}, which needs Python 3.9 or newer"


def refuse_ray_1(spec: Spec) -> None:
    """Before solving, as such a file's other pins are old too, and would hide the real problem."""
    for line in _pip_lines(spec):
        for bound in Requirement(line.text).specifier:
            limit = _version(bound.version.removesuffix(".*"))
            is_cap = bound.operator in ("<", "<=", "==", "===", "~=")
            if (
                is_cap
                and limit
                and (limit.major < 2 or (bound.operator, limit) == ("<", Version("2")))
            ):
                raise BuildError(
                    f"{line.where}: {line.text} asks for Ray 1, and the oldest that launcher "
                    f"supports is {OLDEST_RAY}",
                    hint=_NEWER,
                )


def warn_if_unsupported(ray: str | None, spec: Spec | None = None) -> None:
    if (version := _version(ray or "")) and version < Version(OLDEST_RAY):
        lines = [*_pip_lines(spec), *_conda_lines(spec)] if spec else []
        log.warning(
            "%sRay %s is older than %s, the oldest supported, and may not start; try %s",
            *(f"{lines[0].where}: " if lines else "", ray, OLDEST_RAY, _NEWER),
        )


def require_ray(spec: Spec, from_conda: set[str], from_pip: set[str]) -> None:
    if "ray" not in from_conda | from_pip:
        raise BuildError(
            f"{spec.path} does not install Ray", hint="add the line `- ray[default]` under `- pip:`"
        )
    if not (missing := DEFAULT_EXTRA - from_conda - from_pip):
        return
    lines = _conda_lines(spec) if "ray" in from_conda else _pip_lines(spec)
    if "ray" in from_conda:
        hint = "add the line `- ray-default` under `dependencies:`"
    elif lines:
        wanted = Requirement(lines[0].text)
        wanted.extras.add("default")
        dash = "- " if lines[0].where.startswith(f"{spec.path}:") else ""
        hint = f"change that line to `{dash}{wanted}`"
    else:
        hint = "add the line `- ray[default]` under `- pip:`"
    raise BuildError(
        f"{lines[0].where if lines else spec.path}: Ray lacks its `default` extra, "
        "which the dashboard and jobs need",
        detail=f"missing: {', '.join(sorted(missing))}",
        hint=hint,
    )


def _pip_lines(spec: Spec) -> list[Line]:
    asked = (text for text in spec.pip.requirements if re.match(r"(?i)ray(?![\w.-])", text))
    return [Line(text, spec.pip.where(text)) for text in asked]


def _conda_lines(spec: Spec) -> list[Line]:
    return [line for line in spec.conda if re.match(r"(.*::)?ray(-\w+)?(?![\w.-])", line.text)]


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
