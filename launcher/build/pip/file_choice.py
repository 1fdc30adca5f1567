"""Chooses among a release's files as the project's own tool would on a compute node."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from launcher.build import uv_command
from launcher.build.spec.environment import Spec
from launcher.build.spec.pins import File, Pin
from launcher.build.spec.requirements import ALL
from launcher.build.target import Target

# No output of uv's names the file, but its log does. launcher depends on one exact release of uv.
_SELECTED = re.compile(r"Selecting: (\S+?)==\S+ \[\w+\] \((.+)\)")


def chosen_files(spec: Spec, pins: Sequence[Pin], target: Target) -> dict[str, File | None]:
    """Returns the file of each pin by its name, or None if none suits. Nothing is downloaded."""
    allowed = {pin.name: allowed_files(spec, pin) for pin in pins}
    if spec.uv_project and allowed:
        return _chosen_by_uv(spec, pins, allowed, target)
    return {name: _chosen_by_pip(files, target) for name, files in allowed.items()}


def _chosen_by_pip(files: Sequence[File], target: Target) -> File | None:
    """pip cannot be asked about another machine, but it and Poetry go by packaging's tags.

    Of equals, it takes the last.
    """
    wheels = {file: key for file in reversed(files) if (key := target.preference(file.name))}
    archives = (file for file in reversed(files) if not file.is_wheel)
    return max(wheels, key=wheels.__getitem__) if wheels else next(archives, None)


def _chosen_by_uv(
    spec: Spec, pins: Sequence[Pin], allowed: Mapping[str, Sequence[File]], target: Target
) -> dict[str, File | None]:
    # With a source archive to fall back on, uv has an answer for every package.
    names = [f"{pin.name}-{pin.version}.tar.gz" for pin in pins]
    names += [file.name for files in allowed.values() for file in files if file.is_wheel]
    with tempfile.TemporaryDirectory(prefix="launcher-choice-") as work:
        links = (f'<a href="{quote(name)}">file</a>\n' for name in names)
        Path(work, "files.html").write_text("".join(links))
        Path(work, "wanted.in").write_text("\n".join(allowed))
        command = ["pip", "compile", "wanted.in", "--no-deps", "--prerelease=allow", "--verbose"]
        command += ["--no-config", "--no-cache", "--offline", "--no-index", "-f", "files.html"]
        command += ["--python", sys.executable, "--python-version", target.python]
        command += ["--python-platform", target.uv_platform]
        env = {key: os.environ[key] for key in os.environ if not key.startswith(("UV_", "RUST_"))}
        failure = f"uv cannot choose among the files of the packages in {spec.path}"
        log = uv_command.run(command, failure, Path(work), env, wants_log=True)
    selected = dict(_SELECTED.findall(log))

    def file_of(package: str) -> File | None:
        name = selected[package]
        files = allowed[package]
        if not name.endswith(".whl"):
            return next((file for file in files if not file.is_wheel), None)
        # Of wheels that suit equally well, `uv sync` takes the first, unlike `uv pip`.
        rank = target.preference(name)
        equals = (f for f in files if f.is_wheel and rank and target.preference(f.name) == rank)
        return next(equals, None) or next(file for file in files if file.name == name)

    return {package: file_of(package) for package in allowed}


def allowed_files(spec: Spec, pin: Pin) -> list[File]:
    """Leaves out the files that the project's settings, or its lines with `--hash`, rule out."""
    rules = spec.pip.project
    stated = spec.pip.hashes.get(pin.name, set())
    algorithms = {each.partition(":")[0] for each in stated}

    def is_allowed(file: File) -> bool:
        if {pin.name, ALL}.intersection(rules.no_binary if file.is_wheel else rules.no_build):
            return False
        # A file that has no hash of that kind yet is checked once it has been downloaded.
        is_known = stated and algorithms <= {each.partition(":")[0] for each in file.hashes}
        return not is_known or not stated.isdisjoint(file.hashes)

    return list(filter(is_allowed, pin.files))
