"""A direct pip requirement: one that names a folder, a git commit or a file."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import InvalidMarker, Marker

from launcher.build.spec.placeholders import filled
from launcher.errors import ConfigError
from launcher.util import paths
from launcher.util.hashing import sha256_among
from launcher.util.subprocess import without_credentials

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_HASHES = ("md5", "sha1", "sha224", "sha384", "sha512", "blake2b")
_COMMIT = "[0-9a-fA-F]{7,64}"
_EXTRAS = r"(?:\[([\w\s,.-]*)\])?"
_NAMED = re.compile(rf"([A-Za-z0-9][\w.-]*)\s*{_EXTRAS}\s*@\s*(.+)")


@dataclass(frozen=True)
class Direct:
    kind: Literal["folder", "git", "file"]
    location: str  # as written, without a git revision or a URL's fragment
    where: str
    revision: str = ""  # of a git URL: a commit, a branch, a tag, or HEAD
    subdirectory: str = ""
    sha256: str = ""  # from `#sha256=`
    other_hashes: tuple[str, ...] = ()  # each as ALGORITHM:HEX; the file must have one of them
    extras: tuple[str, ...] = ()
    marker: str = ""
    editable: bool = False  # it matters only for a folder

    @property
    def shown(self) -> str:
        return without_credentials(self.location)

    @property
    def identity(self) -> tuple[str, ...]:
        return (self.shown, self.revision, self.subdirectory, self.sha256)

    @property
    def origin(self) -> str:
        """A hash that lets a lock recognise this requirement without naming its host."""
        return hashlib.sha256(ascii(self.identity).encode()).hexdigest()[:16]

    @property
    def can_move(self) -> bool:
        """Whether it names a branch or a tag, and not a fixed commit."""
        return self.kind == "git" and not re.fullmatch(_COMMIT, self.revision)

    @property
    def is_here(self) -> bool:
        """Whether it is a folder or a file on this machine."""
        return self.kind != "git" and "://" not in self.location

    def path(self, base: Path) -> Path:
        return (base / paths.expand_user(filled(self.location, self.where))).resolve()

    def with_hashes(self, hashes: Sequence[str]) -> Direct:
        """Returns the requirement for a file that a lock has these hashes of, as ALGORITHM:HEX."""
        sha256 = sha256_among(hashes)
        return replace(self, sha256=sha256, other_hashes=() if sha256 else tuple(hashes))

    def within(self, subdirectory: str) -> Direct:
        """Returns the requirement for a subdirectory of this repository or archive."""
        if not subdirectory:
            return self
        inside = os.path.normpath(subdirectory).strip("/")
        if inside.startswith(".."):
            raise ConfigError(f"{self.where}: the subdirectory {inside} is outside the project")
        return replace(self, subdirectory="" if inside == "." else inside)


def is_direct(text: str) -> bool:
    start = re.split(";| --", text)[0].strip()
    return bool(re.search(r"^[.~$]|[/@]|^file:", start)) or start.split("[")[0].endswith(ARCHIVES)


def parse_direct(text: str, where: str, editable: bool = False) -> Direct:
    """Parses pip's forms: `.[extra]`, `name[extra] @ URL ; marker`, `URL#egg=name[extra]`."""
    text, *markers = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
    extras = ""
    text = text.strip().strip("'\"")
    if named := _NAMED.fullmatch(text):
        extras = named[2] or ""
        text = named[3]
    if match := re.fullmatch(rf"(.+?){_EXTRAS}", text):
        text = match[1]
        extras = f"{extras},{match[2] or ''}"
    fragment: dict[str, str] = {}
    if "://" in text or text.startswith("file:"):
        text, _, after = text.partition("#")
        fragment = {key: values[0] for key, values in parse_qs(after).items()}
        extras += "," + fragment.get("egg", "").partition("[")[2].rstrip("]")
    kind, location, revision = _place(text, where)
    direct = Direct(
        kind=kind,
        location=location,
        where=where,
        revision=revision,
        sha256=fragment.get("sha256", "").lower(),
        other_hashes=tuple(f"{name}:{fragment[name]}" for name in _HASHES if name in fragment),
        extras=tuple(sorted(set(re.findall(r"[\w.-]+", extras)))),
        marker=_marker(markers[0], where) if markers else "",
        editable=editable,
    )
    return direct.within(fragment.get("subdirectory", ""))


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
        hint="git+URL for a repository; or fetch it into a folder, and list that",
    )


def _repository(url: str, where: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("https", "http", "ssh", "git", "file") or "://" not in url:
        hint = "git+https://HOST/PATH or git+ssh://git@HOST/PATH"
        raise ConfigError(f"{where}: not a git URL that pip reads", hint=hint)
    url, _, revision = url.rpartition("@") if "@" in parts.path else (url, "", "")
    revision = unquote(revision) or "HEAD"
    if not re.fullmatch(r"\w[^\s:?*\[\\^~\0]*", revision):
        raise ConfigError(f"{where}: {revision!r} cannot name a branch, a tag or a commit")
    return url, revision.lower() if re.fullmatch(_COMMIT, revision) else revision


def _marker(text: str, where: str) -> str:
    try:
        return str(Marker(text))
    except InvalidMarker as error:
        raise ConfigError(f"{where}: not a pip requirement", detail=str(error)) from None
