"""The `pip:` section of an environment, with the requirements files that it names."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from launcher import paths
from launcher.build.spec.direct import Direct, is_direct, parse_direct
from launcher.build.spec.placeholders import filled
from launcher.errors import ConfigError
from launcher.files import read_text
from launcher.tools import without_credentials

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
    "-e": "--editable",
}
INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")
_WITH_VALUE = (*INDEX_OPTIONS, "--trusted-host", "--only-binary")
# Every build installs afresh, and checks hashes.
_NEEDLESS = ("-U", "--upgrade", "--force-reinstall", "--no-cache-dir", "--require-hashes")


@dataclass
class PipSection:
    folder: Path
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    # Lines such as `--find-links wheels`, as written, so that moving the project changes nothing.
    options: list[str] = field(default_factory=list)
    direct: list[Direct] = field(default_factory=list)
    _places: dict[str, str] = field(default_factory=dict, compare=False)
    _seen: set[tuple[Path, bool]] = field(default_factory=set, compare=False)

    def add(self, text: str, where: str, base: Path, constraint: bool = False) -> None:
        # pip-compile's output carries hashes; the lock records its own.
        text = re.sub(r"(^|\s)#.*|\s--hash[=\s]\S+", "", " ".join(text.split())).strip()
        if "\0" in text:
            raise ConfigError(f"{where}: not a pip requirement")
        if text.startswith("-"):
            self._add_option(text, where, base)
        elif is_direct(text) and constraint:
            hint = "list it as a requirement"
            raise ConfigError(f"{where}: a constraint cannot be a folder or a URL", hint=hint)
        elif is_direct(text):
            self.direct.append(parse_direct(text, where))
        elif text:
            self._keep(
                self.constraints if constraint else self.requirements, _parse(text, where), where
            )

    def where(self, text: str) -> str:
        """The `file:line` of a requirement, a constraint or an option."""
        return self._places.get(text, "the environment's pip section")

    def values(self, name: str) -> list[str]:
        return [
            option.partition(" ")[2] for option in self.options if option.startswith(f"{name} ")
        ]

    def header(self) -> list[str]:
        """The indexes as lines of a requirements file that may lie anywhere."""
        return [f"{option.split()[0]} {self.url(option)}" for option in self.indexes().values()]

    def indexes(self) -> dict[str, str]:
        """The options that name an index, by the alias that each has in the lock."""
        named = [option for option in self.options if option.split()[0] in INDEX_OPTIONS]
        return {f"index-{position}": option for position, option in enumerate(named, 1)}

    def sources(self) -> dict[str, list[Direct]]:
        """The lines for each folder, commit or file, by the alias that it has in the lock."""
        identities = sorted({each.identity for each in self.direct})
        return {
            f"source-{position}": [each for each in self.direct if each.identity == identity]
            for position, identity in enumerate(identities, 1)
        }

    def url(self, option: str) -> str:
        value = filled(option.partition(" ")[2], self.where(option))
        return value if "://" in value else (self.folder / paths.typed(value)).resolve().as_uri()

    def local_folders(self) -> list[Path]:
        places = [os.path.expandvars(place) for place in self.values("--find-links")]
        return [(self.folder / paths.typed(p)).resolve() for p in places if "://" not in p]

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
            file = base / paths.typed(value.removeprefix("file:"))
            self._include(file, where, name == "--constraint")
        elif name in _WITH_VALUE and value:
            # As in `--index-url URL --trusted-host HOST`, a line may hold several.
            value, *more = re.split(r" (?=--[a-z])", value, maxsplit=1)
            if not os.path.exists(self.folder / value) and os.path.exists(base / value):
                value = os.path.relpath(base / value, self.folder)
            self._keep(self.options, f"{name} {value}", where)
            self.add("".join(more), where, base)
        elif text in ("--pre", "--no-index"):
            self.options.append(text)
        elif name == "--editable" and value:
            self.direct.append(parse_direct(value, where))
        elif text not in _NEEDLESS:
            raise ConfigError(
                f"{where}: the pip option {without_credentials(text)!r} is not supported",
                hint="remove it; these work: "
                f"-r, -c, -e, {', '.join(_WITH_VALUE)}, --no-index, --pre",
            )

    def _include(self, path: Path, where: str, constraint: bool) -> None:
        if not os.path.isfile(path):
            raise ConfigError(f"{where}: there is no file {path}")
        if (path.resolve(), constraint) in self._seen:
            return
        self._seen.add((path.resolve(), constraint))
        pending = ""
        for number, line in enumerate([*read_text(path).split("\n"), ""], 1):
            if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
                pending += line.rstrip()[:-1]
            else:
                self.add(pending + line, f"{path}:{number}", path.parent, constraint)
                pending = ""


def _parse(text: str, where: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement as error:
        hint = "pip pins with ==" if re.search(r"[^=<>!~]=[^=]", text) else ""
        hint = "give each option a line of its own" if " --" in text else hint
        detail = without_credentials(str(error))
        raise ConfigError(f"{where}: not a pip requirement", detail=detail, hint=hint) from None
