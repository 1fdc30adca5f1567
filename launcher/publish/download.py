"""Fetches a released artifact: its manifest, then its parts, joined and checked."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import requests

from launcher.build.artifact import (
    MANIFEST_VERSION,
    Artifact,
    Manifest,
    Part,
    manifest_path,
    open_artifact,
)
from launcher.errors import ArtifactError
from launcher.util.files import TEXT_LIMIT, clear_partials, parse_versioned, replacing, write_json
from launcher.util.hashing import CHUNK, remember, sha256_of
from launcher.util.http import TIMEOUT, cause_of, open_session, with_retries
from launcher.util.progress import step
from launcher.util.subprocess import without_credentials


def fetch(url: str, cache: Path) -> Artifact:
    """`#sha256=HASH` on the URL pins the file, whatever the release's manifest says."""
    try:
        address = urlsplit(url)
    except ValueError as error:
        raise ArtifactError(f"{without_credentials(url)} is not a URL", detail=str(error)) from None
    folder, _, name = address.path.rpartition("/")
    name = re.sub(r"\.(json|part\d+)$", "", unquote(name))
    shown = without_credentials(urlunsplit((*address[:2], f"{folder}/{name}", "", "")))
    pin = re.fullmatch(r"(?:sha256=([0-9a-f]{64}))?", address.fragment.lower())
    if not pin or not re.fullmatch(r"\w[\w.+-]*", name):
        raise ArtifactError(f"{shown} does not name an artifact", hint=".../NAME.sif[#sha256=HASH]")

    def beside(file: str) -> str:
        return urlunsplit(address._replace(path=f"{folder}/{quote(file)}", fragment=""))

    try:
        with open_session() as session:
            manifest = with_retries(_manifest, session, beside(f"{name}.json"), f"{shown}.json")
            sha256 = pin[1] or (manifest and manifest.sha256)
            if not sha256:
                raise ArtifactError(
                    f"there is no manifest at {shown}.json to check the download against",
                    hint="check the URL, or end it with #sha256=HASH",
                )
            if manifest and manifest.sha256 != sha256:
                raise ArtifactError(
                    f"{shown} has the SHA-256 {manifest.sha256}, not the pinned one"
                )
            path = cache / "downloads" / sha256 / name
            clear_partials(path)
            if not (path.exists() and sha256_of(path, cache) == sha256):
                size = manifest.size if manifest else 0
                parts = (manifest and manifest.parts) or (Part(name, size, sha256),)
                with replacing(path) as partial, step(f"Fetching {shown}", size) as advance:
                    _join(session, {beside(p.name): p for p in parts}, partial, sha256, advance)
                remember(path, sha256, cache)
    except requests.RequestException as error:
        raise ArtifactError(f"cannot fetch {shown}", detail=cause_of(error)) from None
    if manifest:
        write_json(manifest_path(path), manifest.stamped(manifest.sha256, manifest.size))
    return open_artifact(path, cache)


def _manifest(session: requests.Session, url: str, shown: str) -> Manifest | None:
    with session.get(url, stream=True, timeout=TIMEOUT) as answer:
        if answer.status_code in (403, 404):  # object stores say 403 for what is not there
            return None
        _require_success(answer, shown)
        text = b""
        for chunk in answer.iter_content(CHUNK):
            if len(text := text + chunk) > TEXT_LIMIT:
                raise ArtifactError(f"{shown} is over the limit of 1 MiB for a manifest")
    return parse_versioned(text, shown, Manifest, MANIFEST_VERSION)


def _join(
    session: requests.Session,
    parts: dict[str, Part],
    path: Path,
    sha256: str,
    advance: Callable[[int], None],
) -> None:
    whole = hashlib.sha256()
    with path.open("w+b") as file:
        for url, part in parts.items():
            start, own = file.tell(), hashlib.sha256()
            with_retries(_append, session, url, part, file, start, advance)
            file.seek(start)
            while chunk := file.read(CHUNK):
                own.update(chunk)
                whole.update(chunk)
            _require_hash(part.name, own.hexdigest(), part.sha256)
    _require_hash("the joined file", whole.hexdigest(), sha256)


def _append(
    session: requests.Session,
    url: str,
    part: Part,
    file: BinaryIO,
    start: int,
    advance: Callable[[int], None],
) -> None:
    """Goes on from where an earlier try broke off, if the server allows."""
    done = file.tell() - start
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as answer:
        _require_success(answer, part.name)
        if answer.status_code != 206:
            advance(-done)
            file.truncate(file.seek(start))
        for chunk in answer.iter_content(CHUNK):
            advance(file.write(chunk))
            if part.size and file.tell() - start > part.size:
                raise ArtifactError(f"{part.name} is larger than its manifest says")


def _require_success(answer: requests.Response, what: str) -> None:
    said = f"{what}: {answer.status_code} {answer.reason}"
    if answer.status_code >= 500:
        raise requests.HTTPError(said)  # worth another try
    if not answer.ok:
        raise ArtifactError(f"cannot fetch {said}")


def _require_hash(what: str, found: str, expected: str) -> None:
    if found != expected:
        detail = f"its SHA-256 is {found}\nit should be {expected}"
        raise ArtifactError(f"{what} is cut off or has been altered", detail=detail)
