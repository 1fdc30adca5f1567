"""Uploads blobs to a registry in chunks, and resumes after a break or in a later push."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import requests

from launcher.build.formats.oci_archive import OciArchive
from launcher.oci.client import RegistryClient
from launcher.util import paths
from launcher.util.files import write_file
from launcher.util.http import with_retries
from launcher.util.progress import Advance, log
from launcher.util.units import MIB, show_size

# Each is tried if the registry refuses the one before. GitHub's takes at most 4 MiB, and Google's
# takes no chunks at all.
_CHUNK_SIZES = (16 * MIB, 4 * MIB, sys.maxsize)
_CHUNK_REFUSED = (400, 404, 405, 411, 413, 416, 501)
_NO_SUCH_UPLOAD = range(400, 429)
_BINARY = {"Content-Type": "application/octet-stream"}


@dataclass
class _Upload:
    """The state of one blob's upload."""

    blob: dict[str, Any]
    note: Path  # keeps `location` for a later push
    location: str = ""
    received: int | None = None  # the bytes that the registry has, or None if it must be asked
    shown: int = 0  # the bytes that the progress bar has counted


class Uploader:
    """Uploads the blobs of one archive to one repository."""

    def __init__(self, client: RegistryClient, archive: OciArchive, advance: Advance) -> None:
        self._client = client
        self._archive = archive
        self._advance = advance
        self._chunk_sizes = list(_CHUNK_SIZES)

    def upload(self, blob: dict[str, Any]) -> None:
        key = hashlib.sha256(f"{self._client.image.name}@{blob['digest']}".encode()).hexdigest()
        upload = _Upload(blob, paths.cache_dir() / "uploads" / key)
        if upload.note.exists():
            upload.location = upload.note.read_text()
        # Each chunk has retries of its own, so a long upload survives many breaks.
        while not with_retries(self._send_next, upload):
            pass

    def _send_next(self, upload: _Upload) -> bool:
        """Sends one request's worth of the blob. Returns whether the upload is complete."""
        start = self._resume(upload) if upload.received is None else upload.received
        upload.received = None
        size = upload.blob["size"]
        if start < size and (start or size > self._chunk_sizes[0]):
            self._send_chunk(upload, start, min(size, start + self._chunk_sizes[0]))
            return False
        separator = "&" if "?" in upload.location else "?"
        url = f"{upload.location}{separator}digest={upload.blob['digest']}"
        upload.note.unlink(missing_ok=True)
        upload.location = ""  # whatever the answer, this request ends the upload
        body = _Body(size - start, lambda: self._read(upload, start, size))
        self._client.call("PUT", url, body if start < size else b"", _BINARY)
        return True

    def _resume(self, upload: _Upload) -> int:
        """Returns the offset to go on from, after starting a new upload if need be."""
        if upload.location:
            response = self._client.call("GET", upload.location, allowed=_NO_SUCH_UPLOAD)
            received = _received(response) if response.ok else 0
            if received:
                log.info("Resuming after the %s that the registry has", show_size(received))
                upload.location = _location(response)
                return received
        upload.location = _location(self._client.call("POST", "blobs/uploads/"))
        return 0

    def _send_chunk(self, upload: _Upload, start: int, end: int) -> None:
        headers = {**_BINARY, "Content-Range": f"{start}-{end - 1}"}
        body = _Body(end - start, lambda: self._read(upload, start, end))
        response = self._client.call("PATCH", upload.location, body, headers, _CHUNK_REFUSED)
        if response.ok and _received(response) == end:
            upload.location = _location(response)
            upload.received = end
            write_file(upload.note, upload.location.encode(), 0o600)
        else:
            upload.location = ""
            del self._chunk_sizes[0]

    def _read(self, upload: _Upload, start: int, end: int) -> Iterator[bytes]:
        position = start
        for piece in self._archive.part_of(upload.blob, start, end):
            yield piece
            position += len(piece)
            self._advance(position - upload.shown)
            upload.shown = position


@dataclass(frozen=True)
class _Body:
    """A request body that has a length, and can be streamed again after a new login."""

    size: int
    pieces: Callable[[], Iterator[bytes]]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return self.pieces()


def _location(response: requests.Response) -> str:
    return urljoin(response.url, response.headers.get("Location", ""))


def _received(response: requests.Response) -> int:
    """Returns how many bytes of an upload the registry has. It writes none as `0-0`."""
    match = re.search(r"0-([1-9]\d*)", response.headers.get("Range", ""))
    return int(match[1]) + 1 if match else 0
