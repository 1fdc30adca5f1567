"""The `pip:` section of an environment, with the requirements files that it names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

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
_SOURCES = ("--index-url", "--extra-index-url", "--find-links")
_UNLOCKABLE_HINT = "build a wheel of it into ./wheels, then list `--find-links wheels` and its name"


@dataclass
class PipSection:
    folder: Path
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    # Lines such as `--find-links wheels`, as written, so that moving the project changes nothing.
    options: list[str] = field(default_factory=list)
    _seen: set[tuple[Path, bool]] = field(default_factory=set, compare=False)

    def add(self, text: str, where: str, base: Path, constraint: bool = False) -> None:
        text = re.sub(r"(^|\s)#.*", "", text).strip()
        if text.startswith("-"):
            self._add_option(text, where, base)
        elif text:
            (self.constraints if constraint else self.requirements).append(_parse(text, where))

    def header(self) -> list[str]:
        """The options as lines of a requirements file that may lie anywhere."""
        lines = []
        for option in self.options:
            name, _, value = option.partition(" ")
            if name == "--find-links" and "://" not in value:
                value = (self.folder / value).resolve().as_uri()
            if name in _SOURCES:
                lines.append(f"{name} {value}")
        return lines

    def local_folders(self) -> list[Path]:
        places = [o.partition(" ")[2] for o in self.options if o.startswith("--find-links ")]
        return [(self.folder / place).resolve() for place in places if "://" not in place]

    def _add_option(self, text: str, where: str, base: Path) -> None:
        match = re.fullmatch(r"(--[a-z-]+|-[a-z])[=\s]*(.*)", text)
        name, value = (_SHORT.get(match[1], match[1]), match[2].strip("'\"")) if match else ("", "")
        if name in ("--requirement", "--constraint") and value:
            self._include(base / value.removeprefix("file:"), where, name == "--constraint")
        elif name in _SOURCES and value:
            self.options.append(f"{name} {value}")
        elif text in ("--pre", "--no-index"):
            self.options.append(text)
        elif name == "--editable":
            raise _unlockable(text, where)
        else:
            raise ConfigError(
                f"{where}: the pip option {without_credentials(text)!r} is not supported",
                hint=f"remove it; these work: -r, -c, {', '.join(_SOURCES)}, --no-index, --pre",
            )

    def _include(self, path: Path, where: str, constraint: bool) -> None:
        if not path.is_file():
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
    if "://" in text or text.startswith((".", "/", "~")) or text.endswith((".whl", ".tar.gz")):
        raise _unlockable(text, where)
    try:
        # pip-compile's output carries hashes; the lock records its own.
        return str(Requirement(re.sub(r"\s--hash[=\s]\S+", "", " ".join(text.split()))))
    except InvalidRequirement as error:
        hint = "pip pins with ==" if re.search(r"[^=<>!~]=[^=]", text) else ""
        raise ConfigError(f"{where}: not a pip requirement", detail=str(error), hint=hint) from None


def _unlockable(text: str, where: str) -> ConfigError:
    return ConfigError(
        f"{where}: {without_credentials(text)!r} cannot be locked: "
        "it is a folder, file or URL, not a package of an index",
        hint=_UNLOCKABLE_HINT,
    )
