"""Resolves a pyproject.toml or a script that has no uv lock, with its own uv settings."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from launcher.build.lock.lockfile import PipPackage
from launcher.build.pip import projects
from launcher.build.pip.indexes import Indexes
from launcher.build.pip.projects import Project
from launcher.build.pip.resolver import Question, Resolver
from launcher.build.spec import advice
from launcher.build.spec.direct import Direct
from launcher.build.spec.environment import Spec, UvProject
from launcher.build.spec.pins import Pin
from launcher.errors import BuildError
from launcher.util.files import write_file
from launcher.util.progress import said_if_slow
from launcher.util.subprocess import plain_url


def with_project(resolver: Resolver, question: Question) -> Question:
    """Adds the project, with its selected extras and groups, to a question for uv."""
    spec = resolver.spec
    project = spec.uv_project
    assert project
    file = spec.path
    if project.stand_in:
        file = resolver.work / "script/pyproject.toml"
        write_file(file, msgspec.toml.encode(project.stand_in))
    arguments = project_flags(project, file.parent, resolver.work)
    if project.lists_dependencies:
        arguments.append(str(file))
    arguments += [f"--extra={name}" for name in spec.selection.extras]
    arguments += [f"--group={file}:{name}" for name in project.groups]
    wanted = [*question.wanted, *(member.as_uri() for member in project.members)]
    # uv finds the project's other indexes itself.
    indexes = Indexes(Indexes.of(spec).main)
    return replace(question, wanted=wanted, arguments=arguments, indexes=indexes)


def sources_from_elsewhere(resolver: Resolver, pins: Sequence[Pin]) -> list[str]:
    """Returns a further input for uv, if a pin has a source in an extra or group that is left out.

    `uv sync` locks them all, so it obeys such a source even if another package brings the pin in.
    """
    project = resolver.spec.uv_project
    assert project
    lines = [line for pin in pins for line in project.unselected.get(pin.name, ())]
    if not lines:
        return []
    own = {"name": "launcher-sources", "version": "0", "dependencies": lines}
    file = resolver.work / "sources/pyproject.toml"
    write_file(file, msgspec.toml.encode({"project": own, "tool": {"uv": project.source_settings}}))
    return [str(file)]


def synced_versions(resolver: Resolver) -> dict[str, str]:
    """Returns the versions that `uv sync` would install on a node. It writes no lock.

    There are none if uv cannot lock the project for all platforms, which the nodes do not need.
    """
    spec = resolver.spec
    assert spec.uv_project
    command = ["sync", "--dry-run", "--output-format=json", "--quiet", *spec.selection.flags]
    command += project_flags(spec.uv_project, spec.path.parent, resolver.work)
    command += ["--python-platform", resolver.target.uv_platform]
    try:
        with said_if_slow("Asking what `uv sync` would install"):
            changes = json.loads(resolver.run(command, "", Indexes(Indexes.of(spec).main)))
    except BuildError:
        return {}
    return {
        each["name"]: each["version"] for each in changes["sync"]["changes"] if "version" in each
    }


def project_flags(project: UvProject, folder: Path, work: Path) -> list[str]:
    """Has uv run in the project's folder, as it takes some relative paths from where it runs."""
    flags = [f"--directory={folder}"]
    if project.config is not None:
        write_file(file := work / "project-settings.toml", msgspec.toml.encode(project.config))
        flags.append(f"--config-file={file}")
    return flags


def examine_sources(
    resolver: Resolver, pins: Sequence[Pin], keep: Sequence[PipPackage]
) -> list[Project]:
    """Examines the pins that come from no index, and the project itself if it is a package."""
    spec = resolver.spec
    found = {}
    for pin in (pin for pin in pins if not pin.index):
        direct = _declared(spec, pin, resolver.work, keep)
        if (
            spec.uv_project
            and direct.is_here
            and direct.path(spec.pip.folder) in spec.uv_project.virtual
        ):
            continue
        commit = pin.direct.revision if pin.direct else ""
        found[direct.identity] = projects.examine(resolver, direct, commit, pin)
    itself = Direct("folder", ".", str(spec.path), editable=True)
    if spec.uv_project and spec.uv_project.is_package and itself.identity not in found:
        found[itself.identity] = projects.examine(resolver, itself)
    return list(found.values())


def moved_branches(spec: Spec, pins: Sequence[Pin], keep: Sequence[PipPackage]) -> dict[str, str]:
    """Returns the URL of the locked commit, for each package whose branch has moved since."""
    urls = {}
    for pin in pins:
        if not pin.direct or pin.direct.kind != "git":
            continue
        direct = _declared(spec, pin, spec.pip.folder, keep)
        before = projects.locked_before(direct, keep)
        if before and before.commit != pin.direct.revision:
            inside = direct.subdirectory and f"#subdirectory={direct.subdirectory}"
            urls[pin.name] = f"git+{direct.location}@{before.commit}{inside}"
    return urls


def _declared(spec: Spec, pin: Pin, base: Path, keep: Sequence[PipPackage]) -> Direct:
    """Returns the project's own requirement for a pin's source, which a build can find again."""
    place = _place(pin.direct, base) if pin.direct else (plain_url(pin.files[0].location), "")
    mentions = spec.pip.direct if spec.uv_project else []
    for direct in sorted(mentions, key=lambda each: not projects.locked_before(each, keep)):
        if _place(direct, spec.pip.folder) == place:
            return direct
    hint = advice.add_pip(spec, f"{pin.name} @ URL")
    raise BuildError(
        f"a project in {spec.path} needs {pin.name} from a URL, which a lock cannot name",
        hint=f"uv lock, which launcher then follows; or {hint}" if spec.uv_project else hint,
    )


def _place(direct: Direct, base: Path) -> tuple[str, str]:
    location = str(direct.path(base)) if direct.is_here else direct.location
    return re.sub(r"\.git$", "", plain_url(location)), direct.subdirectory
