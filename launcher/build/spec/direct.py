"""A pip requirement that names its own place: a folder, a git commit, or one file."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import InvalidMarker, Marker

from launcher import paths
from launcher.build.spec.placeholders import filled
from launcher.errors import ConfigError
from launcher.tools import without_credentials

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_EXTRAS = r"(?:\[([\w\s,.-]*)\])?"
_NAMED = re.compile(rf"([A-Za-z0-9][\w.-]*)\s*{_EXTRAS}\s*@\s*(.+)")


@dataclass(frozen=True)
class Direct:
    kind: Literal["folder", "git", "file"]
    location: str  # as written, but for a git URL's commit and a URL's fragment
    where: str
    commit: str = ""
    subdirectory: str = ""
    sha256: str = ""  # from `#sha256=`
    extras: tuple[str, ...] = ()
    marker: str = ""

    @property
    def shown(self) -> str:
        return without_credentials(self.location)

    @property
    def identity(self) -> tuple[str, ...]:
        return (self.shown, self.commit, self.subdirectory, self.sha256)

    @property
    def is_here(self) -> bool:
        return self.kind != "git" and "://" not in self.location

    def path(self, base: Path) -> Path:
        return (base / paths.typed(filled(self.location, self.where))).resolve()


def is_direct(text: str) -> bool:
    start = re.split(";| --", text)[0].strip()
    return bool(re.search(r"^[.~$]|[/@]|^file:", start)) or start.split("[")[0].endswith(ARCHIVES)


def parse_direct(text: str, where: str) -> Direct:
    """Reads what pip does: `.[extra]`, `name[extra] @ URL ; marker`, `URL#egg=name[extra]`."""
    text, *markers = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
    extras = ""
    if named := _NAMED.fullmatch(text := text.strip().strip("'\"")):
        extras, text = named[2] or "", named[3]
    if match := re.fullmatch(rf"(.+?){_EXTRAS}", text):
        text, extras = match[1], f"{extras},{match[2] or ''}"
    fragment: dict[str, str] = {}
    if "://" in text or text.startswith("file:"):
        text, _, after = text.partition("#")
        fragment = {key: values[0] for key, values in parse_qs(after).items()}
        extras += "," + fragment.get("egg", "").partition("[")[2].rstrip("]")
    subdirectory = os.path.normpath(fragment.get("subdirectory", ".")).strip("/")
    if subdirectory.startswith(".."):
        raise ConfigError(f"{where}: the subdirectory {subdirectory} is outside the project")
    kind, location, commit = _place(text, where)
    return Direct(
        *(kind, location, where, commit),
        subdirectory="" if subdirectory == "." else subdirectory,
        sha256=fragment.get("sha256", "").lower(),
        extras=tuple(sorted(set(re.findall(r"[\w.-]+", extras)))),
        marker=_marker(markers[0], where) if markers else "",
    )


def _place(text: str, where: str) -> tuple[Literal["folder", "git", "file"], str, str]:
    if text.startswith(("git+", "git://")):
        return "git", *_repository(text.removeprefix("git+"), where)
    if text.startswith("file:"):
        text = unquote(re.sub(r"^file:(//(localhost)?)?", "", text))
    if "://" not in text:
        return "file" if text.endswith(ARCHIVES) else "folder", os.path.normpath(text), ""
    if re.match("https?://", text) and text.partition("?")[0].endswith(ARCHIVES):
        return "file", text, ""
    raise ConfigError(
        f"{where}: {without_credentials(text)!r} is not a wheel, an archive or a git repository",
        hint="git+URL@COMMIT for a repository; or fetch it into a folder, and list that",
    )


def _repository(url: str, where: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("https", "http", "ssh", "git", "file") or "://" not in url:
        hint = "git+https://HOST/PATH@COMMIT or git+ssh://git@HOST/PATH@COMMIT"
        raise ConfigError(f"{where}: not a git URL that pip reads", hint=hint)
    url, _, revision = url.rpartition("@") if "@" in parts.path else (url, "", "")
    if re.fullmatch(r"[0-9a-fA-F]{7,64}", revision):
        return url, revision.lower()
    shown = url if parts.scheme == "ssh" and not parts.password else without_credentials(url)
    raise ConfigError(
        f"{where}: git+{shown} is not pinned to a commit",
        detail=f"{revision} is a branch or a tag, which can move" if revision else "",
        hint=f"git+{shown}@COMMIT, with the hash that "
        f"`git ls-remote {shlex.quote(shown)} {shlex.quote(revision or 'HEAD')}` prints",
    )


def _marker(text: str, where: str) -> str:
    try:
        return str(Marker(text))
    except InvalidMarker as error:
        raise ConfigError(f"{where}: not a pip requirement", detail=str(error)) from None
