"""Downloads a released artifact, joins its parts and verifies their hashes."""

from __future__ import annotations

import hashlib
import math
import re
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import msgspec
import requests

from launcher.build.artifact import MANIFEST_VERSION, Artifact, Manifest, Part, manifest_path
from launcher.build.formats.inspect import open_artifact
from launcher.errors import ArtifactError
from launcher.util.files import TEXT_LIMIT, atomic_path, clear_partials, parse_versioned, write_json
from launcher.util.hashing import CHUNK, remember, sha256_of
from launcher.util.http import TIMEOUT, cause_of, download, open_session, with_retries
from launcher.util.progress import Advance, step
from launcher.util.subprocess import without_credentials


def fetch(url: str, cache: Path) -> Artifact:
    """Downloads the artifact at `url` into the cache, unless it is there already.

    A URL that ends in `#sha256=HASH` pins the file, and then needs no manifest. Raises
    ArtifactError if the download fails or does not match its hash.
    """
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

    def sibling_url(file: str) -> str:
        return urlunsplit(address._replace(path=f"{folder}/{quote(file)}", fragment=""))

    try:
        with open_session() as session:
            manifest = with_retries(
                _fetch_manifest, session, sibling_url(f"{name}.json"), f"{shown}.json"
            )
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
                urls = {sibling_url(part.name): part for part in parts}
                with atomic_path(path) as partial, step(f"Fetching {shown}", size) as advance:
                    _download_parts(session, urls, partial, sha256, advance)
                remember(path, sha256, cache)
    except requests.RequestException as error:
        raise ArtifactError(f"cannot fetch {shown}", detail=cause_of(error)) from None
    if manifest:
        write_json(manifest_path(path), msgspec.structs.replace(manifest, parts=()))
    return open_artifact(path, cache)


def _fetch_manifest(session: requests.Session, url: str, shown: str) -> Manifest | None:
    """Returns the manifest at `url`, or None if there is none."""
    with session.get(url, stream=True, timeout=TIMEOUT) as response:
        if response.status_code in (403, 404):  # object stores return 403 for a missing file
            return None
        _require_success(response, shown)
        text = b""
        for chunk in response.iter_content(CHUNK):
            text += chunk
            if len(text) > TEXT_LIMIT:
                raise ArtifactError(f"{shown} is over the limit of 1 MiB for a manifest")
    return parse_versioned(text, shown, Manifest, MANIFEST_VERSION)


def _download_parts(
    session: requests.Session,
    parts: dict[str, Part],
    path: Path,
    sha256: str,
    advance: Advance,
) -> None:
    """Writes `parts`, given by URL, to `path` in order, and verifies each and the whole."""
    whole_hash = hashlib.sha256()
    with path.open("w+b") as file:
        for url, part in parts.items():
            start = file.tell()
            part_hash = hashlib.sha256()
            _download_part(session, url, part, file, advance)
            file.seek(start)
            while chunk := file.read(CHUNK):
                part_hash.update(chunk)
                whole_hash.update(chunk)
            _require_hash(part.name, part_hash.hexdigest(), part.sha256)
    _require_hash("the joined file", whole_hash.hexdigest(), sha256)


def _download_part(
    session: requests.Session, url: str, part: Part, file: BinaryIO, advance: Advance
) -> None:
    def get(headers: dict[str, str]) -> requests.Response:
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT)
        _require_success(response, part.name)
        return response

    start = file.tell()
    download(get, file, part.size or math.inf, advance)
    if part.size and file.tell() - start > part.size:
        raise ArtifactError(f"{part.name} is larger than its manifest says")


def _require_success(response: requests.Response, what: str) -> None:
    status = f"{what}: {response.status_code} {response.reason}"
    if response.ok:
        return
    response.close()
    if response.status_code >= 500 or response.status_code == 429:
        raise requests.HTTPError(status, response=response)  # `with_retries` retries this
    raise ArtifactError(f"cannot fetch {status}")


def _require_hash(what: str, found: str, expected: str) -> None:
    if found != expected:
        detail = f"its SHA-256 is {found}\nit should be {expected}"
        raise ArtifactError(f"{what} is cut off or has been altered", detail=detail)
