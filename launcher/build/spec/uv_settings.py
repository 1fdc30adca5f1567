"""What `[tool.uv]` says about where packages come from, and how they are built."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from launcher.build.spec.direct import Direct, parse_direct
from launcher.build.spec.pyproject import Pyproject, plain
from launcher.build.spec.requirements import ALL, PipSection
from launcher.util.progress import log
from launcher.util.toml import TomlFile

# Each of uv's settings is in one of these four lists, and any other is named in a warning.
_PASSED_TO_BUILDS = (
    "build-constraint-dependencies",
    "config-settings",
    "config-settings-package",
    "extra-build-variables",
    "require-build-hashes",
)
# uv applies these as it locks, or `add_rules` does.
_OBEYED = """
    conflicts constraint-dependencies default-groups dependency-groups dependency-metadata
    dev-dependencies environments exclude-dependencies exclude-newer exclude-newer-package
    extra-build-dependencies extra-index-url find-links fork-strategy index index-strategy index-url
    no-binary no-binary-package no-build no-build-isolation no-build-isolation-package
    no-build-package no-index no-sources no-sources-package override-dependencies package prerelease
    prerelease-package required-environments resolution sources upgrade upgrade-package workspace
    build-backend
""".split()  # noqa: SIM905
# These change how uv works, and not what it installs.
_WITHOUT_EFFECT = """
    add-bounds allow-insecure-host audit cache-dir cache-keys check-url compile-bytecode
    concurrent-builds concurrent-downloads concurrent-installs http-proxy https-proxy
    keyring-provider link-mode managed native-tls no-cache no-proxy offline preview preview-features
    proxy-index publish-url pypy-install-mirror python-downloads python-downloads-json-url
    python-install-mirror python-preference reinstall reinstall-package system-certs
    trusted-publishing
""".split()  # noqa: SIM905
# `uv sync` passes over the last two, so the `uv pip` commands that launcher runs must too.
_WITHHELD = ("required-version", "pip", "torch-backend")
# uv takes these from a pyproject.toml alone, and refuses them in a file of settings.
_NOT_SETTINGS = (
    "build-backend",
    "conflicts",
    "default-groups",
    "dependency-groups",
    "dev-dependencies",
    "environments",
    "managed",
    "package",
    "required-environments",
    "sources",
    "workspace",
)


class _Source(msgspec.Struct):
    git: str = ""
    rev: str = ""
    tag: str = ""
    branch: str = ""
    url: str = ""
    path: str = ""
    subdirectory: str = ""
    editable: bool = False
    package: bool = True


class _Index(msgspec.Struct):
    url: str
    name: str = ""
    explicit: bool = False
    default: bool = False
    format: str = "simple"


class _BuildDependency(msgspec.Struct, rename="kebab"):
    requirement: str
    match_runtime: bool = False


class _Table(msgspec.Struct, rename="kebab"):
    package: bool | None = None
    default_groups: list[str] | str = msgspec.field(default_factory=lambda: ["dev"])
    dev_dependencies: list[str] | None = None
    override_dependencies: list[Any] = []
    constraint_dependencies: list[Any] = []
    sources: dict[str, _Source | list[_Source]] = {}
    index: list[_Index] = []
    index_url: str = ""
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool = False
    index_strategy: str = "first-index"
    no_binary: bool = False
    no_binary_package: list[str] = []
    no_build: bool = False
    no_build_package: list[str] = []
    no_build_isolation: bool = False
    no_build_isolation_package: list[str] = []
    extra_build_dependencies: dict[str, list[str | _BuildDependency]] = {}


@dataclass(frozen=True)
class UvSettings:
    pyproject: Pyproject
    written: dict[str, Any]
    table: _Table

    @classmethod
    def of(cls, pyproject: Pyproject) -> UvSettings:
        file = pyproject.file
        keys = ("tool", "uv")
        written = plain(file.converted(pyproject.tables.tool.get("uv", {}), dict[str, Any], keys))
        file.converted(written, _Table, keys)
        if file.path.name == "pyproject.toml" and (pyproject.folder / "uv.toml").is_file():
            own_file = TomlFile.read(pyproject.folder / "uv.toml")
            own_file.converted(plain(own_file.document), _Table)
            written |= plain(own_file.document)
        return cls(pyproject, written, msgspec.convert(written, _Table))

    @property
    def groups(self) -> list[str]:
        has_older_dev_list = self.table.dev_dependencies is not None
        return sorted({*self.pyproject.groups, *(["dev"] if has_older_dev_list else [])})

    @property
    def default_groups(self) -> list[str]:
        if isinstance(self.table.default_groups, str):  # "all"
            return self.groups
        named = map(canonicalize_name, self.table.default_groups)
        return [name for name in named if name in self.groups]

    def portable(self) -> dict[str, Any]:
        """Returns the table with absolute paths, for use in a file in another folder."""

        def anchored(value: Any, key: str = "") -> Any:
            if isinstance(value, dict):
                return {name: anchored(item, name) for name, item in value.items()}
            if isinstance(value, list):
                return [anchored(item, key) for item in value]
            is_place = key in ("path", "url", "index-url", "extra-index-url", "find-links")
            is_path = is_place and isinstance(value, str) and "://" not in value
            return os.path.normpath(self.pyproject.folder / value) if is_path else value

        return {k: anchored(v, k) for k, v in self.written.items() if k not in _WITHHELD}

    def config(self) -> dict[str, Any] | None:
        """Returns replacement settings if uv must not see some of the project's, or else None."""
        if self.written.keys().isdisjoint(_WITHHELD):
            return None
        return {key: value for key, value in self.portable().items() if key not in _NOT_SETTINGS}

    def add_indexes(self, section: PipSection, for_all_packages: bool) -> None:
        table = self.table
        indexes = [*table.index, *(_Index(url) for url in table.extra_index_url)]
        indexes += [_Index(url, format="flat") for url in table.find_links]
        if table.index_url:
            indexes.append(_Index(table.index_url, default=True))
        for index in indexes:
            is_explicit = index.explicit or not for_all_packages
            flag = "--index-url" if index.default and not is_explicit else "--extra-index-url"
            flag = "--find-links" if index.format == "flat" else flag
            option = f"{flag} {self._from(section.folder, index.url)}"
            section.add_index(option, self.pyproject.file.where("uv", index.url))
            section.project.index_names.setdefault(option, index.name)
            if is_explicit:
                section.project.explicit_indexes.append(option)

    def add_rules(self, section: PipSection) -> None:
        """Adds the settings that apply to a whole workspace."""
        table = self.table
        rules = section.project
        rules.index_strategy = table.index_strategy
        rules.build = {key: self.written[key] for key in _PASSED_TO_BUILDS if key in self.written}
        rules.no_binary = [ALL] if table.no_binary else _names(table.no_binary_package)
        rules.no_build = [ALL] if table.no_build else _names(table.no_build_package)
        known = {*_PASSED_TO_BUILDS, *_OBEYED, *_WITHOUT_EFFECT, *_WITHHELD}
        for key in sorted(self.written.keys() - known):
            where = self.pyproject.file.where("uv", key)
            log.warning("%s: launcher's uv has no setting %.60r, so it is not obeyed", where, key)
        if table.no_index:
            section.options.append("--no-index")
        if table.no_build_isolation:
            section.options.append("--no-build-isolation")
        for name in table.no_build_isolation_package:
            section.options.append(f"--no-build-isolation-package {canonicalize_name(name)}")
        for name, needs in table.extra_build_dependencies.items():
            for need in (_BuildDependency(n) if isinstance(n, str) else n for n in needs):
                if need.match_runtime:
                    rules.seeing_environment.append(canonicalize_name(name))
                else:
                    added = rules.build.setdefault("extra-build-dependencies", {})
                    added.setdefault(name, []).append(need.requirement)

    def virtual_folders(self) -> Iterator[Path]:
        """Yields its own folder, and those that it names, if it says that they are no package."""
        folder = self.pyproject.folder
        if self.table.package is False:
            yield folder.resolve()
        for sources in self.table.sources.values():
            for source in sources if isinstance(sources, list) else [sources]:
                if source.path and not source.package:
                    yield (folder / source.path).resolve()

    def places(self, base: Path) -> Iterator[Direct]:
        """Yields each folder, repository and archive that the project names, from `base`."""
        pyproject = self.pyproject
        table = self.table
        for name, sources in table.sources.items():
            where = pyproject.file.where("sources", name)
            for source in sources if isinstance(sources, list) else [sources]:
                revision = source.rev or source.tag or source.branch
                text = source.url or (source.path and f"./{self._from(base, source.path)}")
                if source.git:
                    text = f"git+{source.git.removeprefix('git+')}{revision and f'@{revision}'}"
                if text:
                    yield parse_direct(text, where, source.editable).within(source.subdirectory)
        others = [*table.override_dependencies, *table.constraint_dependencies]
        others = [text for text in (*others, *(table.dev_dependencies or ())) if type(text) is str]
        lines = pyproject.requirements(pyproject.extras, pyproject.groups)
        for line in [*lines, *pyproject.lines(others, "uv")]:
            if url := Requirement(line.text).url:
                url = url.replace("${PROJECT_ROOT}", str(pyproject.folder))
                yield parse_direct(url, line.where)

    def _from(self, base: Path, place: str) -> str:
        return place if "://" in place else os.path.relpath(self.pyproject.folder / place, base)


def _names(written: list[str]) -> list[str]:
    return [canonicalize_name(name) for name in written]
