"""Asks uv what a uv.lock holds. Nothing here needs a network or a Python, or writes a file."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from launcher.build import uv_command
from launcher.build.spec.direct import parse_direct
from launcher.build.spec.environment import Selection
from launcher.build.spec.pins import LOCK_LIMIT, File, Pin, ProjectLock
from launcher.build.spec.uv_settings import UvSettings
from launcher.errors import BuildError, ConfigError
from launcher.util.files import read_text, write_file
from launcher.util.subprocess import plain_url

_WITHOUT_HASH = re.compile(r'(?m)^(\s+|sdist = |wheels = \[)\{ (url|path) = "[^"]*"(?!.*hash = )')
_FILE_IN_ERROR = (
    re.compile(r"(?:Failed to parse:?|failed to read from file) `([^`]+)`"),
    re.compile(r"(?m)Failed to parse: (.+\.toml)$"),
    re.compile(r"`([^`]+)` does not contain a PEP 723"),
)


class _File(msgspec.Struct):
    url: str = ""
    path: str = ""
    hashes: dict[str, str] = {}


class _Edge(msgspec.Struct):
    id: str


class _Node(msgspec.Struct):
    """A package, or one of its extras or groups."""

    kind: str | dict[str, str]
    name: str = ""
    version: str = ""
    source: dict[str, Any] = {}
    dependencies: list[_Edge] = []
    wheels: list[_File] = []
    sdist: _File | None = None

    @property
    def folder(self) -> str:
        places = (self.source.get(key) for key in ("editable", "directory", "virtual", "path"))
        return next(filter(None, places), "")

    @property
    def index(self) -> str:
        """The URL or the folder of its index, or "" if it comes from none."""
        registry = self.source.get("registry", {})
        return str(registry.get("url") or registry.get("path") or "")

    def files(self, base: Path) -> tuple[File, ...]:
        def location(file: _File) -> str:
            # uv joins a path that starts at the index's folder to the workspace's.
            return file.url or os.path.join(self.index, os.path.relpath(file.path, base))

        listed = [file for file in (*self.wheels, self.sdist) if file and (file.url or file.path)]
        return tuple(File.at(location(file), file.hashes, base) for file in listed)


class _Metadata(msgspec.Struct):
    resolution: dict[str, _Node] = {}


def read(
    path: Path, command: str, folder: Path, flags: list[str], selection: Selection
) -> ProjectLock:
    """Reads a uv.lock, for one selection of extras and groups.

    `uv export` applies the selection, and `uv workspace metadata` lists each package's files. An
    export as pylock.toml would do both, but it downloads every file that has no hash.
    """
    read_text(path, limit=LOCK_LIMIT)  # for its errors, which uv does not give as clearly
    again = f"{command}; or restore {path.name} from version control"
    try:
        described = _ask(["workspace", "metadata", "--frozen", *flags], folder, path, again)
        export = ["export", "--frozen", "--no-header", "--no-annotate", *flags, *selection.flags]
        exported = _ask(export, folder, path, again)
    except ConfigError as error:
        if "incompatible with the declared conflicts" in error.detail:
            error.message = f"{path} does not allow this choice of extras and groups"
            error.hint = "leave out one of them"
        raise
    nodes = msgspec.json.decode(described, type=_Metadata).resolution
    packages = [node for node in nodes.values() if node.kind == "package"]
    lines = exported.replace("\\\n", "").splitlines()
    indexes = functools.cache(lambda: _exported_indexes(path, folder, flags, selection))
    pins = tuple(_pin(line, packages, path, folder, indexes) for line in lines if line.strip())
    return ProjectLock(path, "uv", command, pins, with_ray=tuple(_with_ray(nodes, folder)))


def with_named_indexes(lock: ProjectLock, named: Sequence[str]) -> ProjectLock:
    """Treats each index that the project does not name as a mirror of the public one."""
    known = set(map(plain_url, named))
    others = {p.index for p in lock.pins if any(file.is_public for file in p.files) and p.index}
    mirrors = {index for index in others if plain_url(index) not in known}
    pins = [replace(pin, index="") if pin.index in mirrors else pin for pin in lock.pins]
    return replace(lock, pins=tuple(pins), mirrors=tuple(sorted(mirrors)))


def workspace_root(folder: Path) -> Path:
    return Path(_ask(["workspace", "dir"], folder, folder / "pyproject.toml").rstrip("\n"))


def workspace_members(root: UvSettings) -> list[Path]:
    listed = _ask(["workspace", "list", "--paths"], root.pyproject.folder, root.pyproject.file.path)
    return [Path(line) for line in listed.splitlines()]


def _ask(arguments: list[str], folder: Path, file: Path, hint: str = "") -> str:
    """Runs uv offline. If it fails without naming a file, the error uses `file` and `hint`."""
    # Without its settings, uv also does not insist on the release that a project requires.
    arguments = [*arguments, "--offline", "--no-cache", "--no-config"]
    arguments += ["--preview-features", "workspace-metadata"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    try:
        return uv_command.run(arguments, "", folder, variables)
    except BuildError as error:
        named = next(filter(None, (each.search(error.detail) for each in _FILE_IN_ERROR)), None)
        blamed = Path(os.path.normpath(folder / named[1])) if named else file
        if not hint or blamed.name != file.name:
            hint = uv_command.hint_for_unreadable(error.detail) or "correct it there"
        line = re.search(r"at line (\d+)", error.detail)
        where = f"{blamed}:{line[1]}" if line else blamed
        message = f"{where}: uv cannot read this"
        raise ConfigError(message, detail=error.detail, hint=hint) from None


def _exported_indexes(
    lock: Path, folder: Path, flags: list[str], selection: Selection
) -> dict[tuple[str, str], str]:
    """Returns the index of each selected package, by its name and marker.

    Only an export as pylock.toml names it. That runs on a copy of the lock in which every file has
    a hash, so that it downloads nothing.
    """
    with tempfile.TemporaryDirectory(prefix="launcher-export-") as name:
        top = os.path.realpath(name)
        script = lock.with_suffix("")
        for file in (script, lock.with_name("pyproject.toml"), folder / "pyproject.toml"):
            if file.is_file():
                write_file(Path(f"{top}{file.resolve().parent}", file.name), file.read_bytes())
        text = _WITHOUT_HASH.sub(
            rf'\g<0>, hash = "sha256:{"0" * 64}"', read_text(lock, limit=LOCK_LIMIT)
        )
        copy = Path(f"{top}{lock.resolve().parent}", lock.name)
        write_file(copy, text.encode())
        own = [f"--script={copy.with_suffix('')}"] if flags else []
        export = ["export", "--frozen", "--format=pylock.toml", *own, *selection.flags]
        exported = msgspec.toml.decode(_ask(export, Path(f"{top}{folder.resolve()}"), lock))
    return {
        (package["name"], package.get("marker", "")): unquote(package["index"]).replace(top, "", 1)
        for package in exported["packages"]
        if "index" in package
    }


def _pin(
    line: str,
    packages: list[_Node],
    lock: Path,
    folder: Path,
    indexes: Callable[[], dict[tuple[str, str], str]],
) -> Pin:
    text, *stated = [part.strip() for part in line.removeprefix("-e ").split("--hash=")]
    text, _, marker = text.partition(" ; ")
    if exact := re.fullmatch(r"([\w.-]+)==(\S+)", text):
        alike = [n for n in packages if (n.name, n.version) == exact.groups() and n.index]
        node = alike[0]
        if len(alike) > 1:
            index = plain_url(indexes()[node.name, marker])
            node = next(each for each in alike if plain_url(unquote(each.index)) == index)
        url = node.index if "://" in node.index else ""
        files = node.files(lock.resolve().parent)
        return Pin(node.name, node.version, files, None, marker, url, shares_release=len(alike) > 1)

    direct = parse_direct(text, str(lock), editable=line.startswith("-e "))
    if direct.is_here:
        place = direct.path(lock.parent)
        node = next(n for n in packages if n.folder and Path(n.folder).resolve() == place)
        direct = replace(direct, location=os.path.relpath(place, folder.resolve()))
    else:
        name = text.partition(" @ ")[0]
        identifier = direct.revision or direct.location
        alike = [node for node in packages if node.name == name]
        node = max(alike, key=lambda node: identifier in str(node.source))
    pin = Pin(node.name, node.version, marker=marker)
    hashes = dict(each.partition(":")[::2] for each in stated)
    if direct.kind == "file" and direct.location.partition("?")[0].endswith(".whl"):
        return replace(pin, files=(File.at(direct.location, hashes, folder),))
    return replace(pin, direct=direct.with_hashes(stated))


def _with_ray(nodes: dict[str, _Node], folder: Path) -> Iterator[str]:
    """Yields the flag of each extra or group of this project that depends on Ray."""
    leading = {key for key, node in nodes.items() if node.name == "ray"}
    while more := {
        key
        for key, node in nodes.items()
        if key not in leading and any(edge.id in leading for edge in node.dependencies)
    }:
        leading |= more
    for node in (nodes[key] for key in sorted(leading)):
        if (
            isinstance(node.kind, dict)
            and node.folder
            and Path(node.folder).resolve() == folder.resolve()
        ):
            yield from (f"--{kind} {name}" for kind, name in node.kind.items())
