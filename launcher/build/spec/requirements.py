"""The `pip:` section of an environment, with the requirements files that it names."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from launcher.build.spec.direct import Direct, is_direct, parse_direct
from launcher.build.spec.placeholders import filled
from launcher.build.target import require_valid_marker
from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.files import read_text
from launcher.util.subprocess import without_credentials

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
    "-e": "--editable",
}
INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")
FORMAT_OPTIONS = ("--only-binary", "--no-binary")
_WITH_VALUE = (*INDEX_OPTIONS, *FORMAT_OPTIONS, "--trusted-host", "--no-build-isolation-package")
_SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--no-build-isolation")
_HASH = re.compile(r"\s--hash[=\s](\S+)")
ALL = ":all:"
# These are ignored, because every build is a fresh installation that checks hashes.
_NEEDLESS = ("-U", "--upgrade", "--force-reinstall", "--no-cache-dir", "--require-hashes")
_LONGEST_LINE = 20_000
_EXAMPLE = "NAME, or NAME[EXTRA]>=VERSION"


class ProjectRules(msgspec.Struct):
    """The settings that a uv or pixi project has, and a requirements file does not."""

    urls: dict[str, str] = {}  # of the files in its own lock, by their hash or else their name
    index_names: dict[str, str] = {}  # by option
    explicit_indexes: list[str] = []  # the options that serve only packages which name them
    index_strategy: str = "unsafe-best-match"  # as pip, the best version from any index
    build: dict[str, Any] = {}  # uv's settings for building source packages
    no_binary: list[str] = []  # the packages that must be built from source, or ALL
    no_build: list[str] = []  # those that must not be
    seeing_environment: list[str] = []  # packages whose build is to see the environment


@dataclass
class PipSection:
    folder: Path
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    # Lines such as `--find-links wheels`, as written, so that moving the project changes nothing.
    options: list[str] = field(default_factory=list)
    direct: list[Direct] = field(default_factory=list)
    hashes: dict[str, set[str]] = field(default_factory=dict)  # what `--hash` allows, by package
    project: ProjectRules = field(default_factory=ProjectRules)
    _places: dict[str, str] = field(default_factory=dict, compare=False)
    _seen: set[tuple[Path, bool]] = field(default_factory=set, compare=False)

    def add(self, text: str, where: str, base: Path, constraint: bool = False) -> None:
        text = re.sub(r"(^|\s)#.*", "", " ".join(text.split()))
        hashes = [each.lower() for each in _HASH.findall(text)]
        text = _HASH.sub("", text).strip()
        require_short(text, where)
        if "\0" in text:
            raise ConfigError(f"{where}: not a pip requirement")
        if unisolated := re.fullmatch(r"([\w.-]+)(.*) --no-build-isolation", text):
            self.options.append(f"--no-build-isolation-package {unisolated[1]}")
            text = unisolated[1] + unisolated[2]
        if text.startswith("-"):
            self._add_option(text, where, base)
        elif is_direct(text) and constraint:
            hint = "list it as a requirement"
            raise ConfigError(f"{where}: a constraint cannot be a folder or a URL", hint=hint)
        elif is_direct(text):
            direct = parse_direct(text, where)
            self.direct.append(replace(direct, other_hashes=(*direct.other_hashes, *hashes)))
        elif text:
            kind = self.constraints if constraint else self.requirements
            self._keep(kind, parse_requirement(text, where), where)
            if hashes:
                name = canonicalize_name(Requirement(text).name)
                self.hashes.setdefault(name, set()).update(hashes)

    def add_index(self, option: str, where: str) -> None:
        if option not in self.options:
            self._keep(self.options, option, where)

    def where(self, text: str) -> str:
        """Returns the `file:line` of a requirement, a constraint or an option."""
        return self._places.get(text, "the environment's pip section")

    def values(self, name: str) -> list[str]:
        return [
            option.partition(" ")[2] for option in self.options if option.startswith(f"{name} ")
        ]

    def is_isolated(self, name: str) -> bool:
        """Returns whether a source package is built in isolation from the environment."""
        named = [canonicalize_name(each) for each in self.values("--no-build-isolation-package")]
        return "--no-build-isolation" not in self.options and name not in named

    def indexes(self) -> dict[str, str]:
        """Returns the options that name an index, by the alias that each has in the lock."""
        named = [option for option in self.options if option.split()[0] in INDEX_OPTIONS]
        return {f"index-{position}": option for position, option in enumerate(named, 1)}

    def sources(self) -> dict[str, list[Direct]]:
        """Returns the lines for each folder, commit or file, by its alias in the lock."""
        identities = sorted({each.identity for each in self.direct})
        return {
            f"source-{position}": [each for each in self.direct if each.identity == identity]
            for position, identity in enumerate(identities, 1)
        }

    def url(self, option: str) -> str:
        value = filled(option.partition(" ")[2], self.where(option))
        if "://" not in value:
            return (self.folder / paths.expand_user(value)).resolve().as_uri()
        # This is where uv and Poetry look for the login to an index that has a name.
        name = re.sub(r"\W", "_", self.project.index_names.get(option, "")).upper()
        logins = (
            [os.environ.get(f"{tool}_{name}_{part}", "") for part in ("USERNAME", "PASSWORD")]
            for tool in ("UV_INDEX", "POETRY_HTTP_BASIC")
        )
        login = next(filter(any, logins), None)
        if not (name and login):
            return value
        written = ":".join(quote(part, safe="") for part in login)
        return re.sub("://([^/]*@)?", f"://{written}@", value, count=1)

    def local_folders(self) -> list[Path]:
        places = [os.path.expandvars(place) for place in self.values("--find-links")]
        return [(self.folder / paths.expand_user(p)).resolve() for p in places if "://" not in p]

    def _keep(self, kind: list[str], text: str, where: str) -> None:
        kind.append(text)
        self._places.setdefault(text, where)

    def _add_option(self, text: str, where: str, base: Path) -> None:
        match = re.fullmatch(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", text)
        name, value = (_SHORT.get(match[1], match[1]), match[2].strip("'\"")) if match else ("", "")
        if name in ("--requirement", "--constraint") and re.match("https?://", value):
            hint = "download it, and name the file"
            raise ConfigError(f"{where}: a requirements file at a URL can change", hint=hint)
        if name in ("--requirement", "--constraint") and value:
            file = base / paths.expand_user(value.removeprefix("file:"))
            self.include(file, where, name == "--constraint")
        elif name in _WITH_VALUE and value:
            # As in `--index-url URL --trusted-host HOST`, a line may hold several.
            value, *more = re.split(r" (?=--[a-z])", value, maxsplit=1)
            if not os.path.exists(self.folder / value) and os.path.exists(base / value):
                value = os.path.relpath(base / value, self.folder)
            self._keep(self.options, f"{name} {value}", where)
            self.add("".join(more), where, base)
        elif text in _SWITCHES:
            self.options.append(text)
        elif name == "--editable" and value:
            self.direct.append(parse_direct(value, where, editable=True))
        elif text not in _NEEDLESS:
            raise ConfigError(
                f"{where}: the pip option {without_credentials(text)!r} is not supported",
                hint=f"remove it; these work: -r, -c, -e, {', '.join([*_WITH_VALUE, *_SWITCHES])}",
            )

    @property
    def included_files(self) -> set[Path]:
        return {path for path, _ in self._seen}

    def include(self, path: Path, where: str, constraint: bool = False) -> None:
        if not os.path.isfile(path):
            raise ConfigError(f"{where}: there is no file {path}")
        if (path.resolve(), constraint) in self._seen:
            return
        self._seen.add((path.resolve(), constraint))
        pending: list[str] = []
        for number, line in enumerate([*read_text(path).split("\n"), ""], 1):
            if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
                pending.append(line.rstrip()[:-1])
            else:
                first = number - len(pending)
                self.add("".join([*pending, line]), f"{path}:{first}", path.parent, constraint)
                pending = []


def require_short(text: str, where: str) -> None:
    if len(text) > _LONGEST_LINE:
        raise ConfigError(f"{where}: over the limit of {_LONGEST_LINE:,} characters for a line")


def parse_requirement(text: str, where: str) -> str:
    require_short(text, where)
    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError) as error:
        hint = "pip pins with ==" if re.search(r"[^=<>!~]=[^=]", text) else _EXAMPLE
        hint = "give each option a line of its own" if " --" in text else hint
        detail = without_credentials(str(error))
        raise ConfigError(f"{where}: not a pip requirement", detail=detail, hint=hint) from None
    require_valid_marker(requirement.marker, where)
    return str(requirement)
