"""Hashing large files, and remembering the answer for as long as a file is untouched."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path

from launcher.util.files import write_file

CHUNK = 1 << 20


def sha256_of(path: Path, cache: Path | None = None) -> str:
    memo = _memo(path, cache) if cache else None
    if memo and memo.exists():
        return memo.read_text()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    if cache and memo == _memo(path, cache):
        remember(path, digest.hexdigest(), cache)
    return digest.hexdigest()


def remember(path: Path, sha256: str, cache: Path) -> None:
    with suppress(OSError):  # only a saving of time
        write_file(_memo(path, cache), sha256.encode())


def _memo(path: Path, cache: Path) -> Path:
    # Every write moves ctime, and unlike mtime it cannot be set back.
    stat = path.stat()
    identity = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return cache / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()
