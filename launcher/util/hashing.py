"""SHA-256 of large files, cached for as long as a file is unchanged."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.util.files import write_file

CHUNK = 1 << 20


def sha256_of(path: Path, cache: Path | None = None) -> str:
    """Returns a file's SHA-256 in hex. With `cache`, an unchanged file is read only once."""
    entry = _cache_entry(path, cache) if cache else None
    if entry and entry.exists():
        return entry.read_text()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    if cache and entry == _cache_entry(path, cache):
        remember(path, digest.hexdigest(), cache)
    return digest.hexdigest()


def remember(path: Path, sha256: str, cache: Path) -> None:
    """Caches the hash of a file as it is now, for `sha256_of`."""
    with suppress(OSError):  # the file has gone again
        save_hash(_cache_entry(path, cache), sha256)


def hash_entry(identity: object, cache: Path) -> Path:
    """Returns where a file's hash is cached. `identity` must change whenever the file does."""
    return cache / "digests" / hashlib.sha256(ascii(identity).encode()).hexdigest()


def save_hash(entry: Path | None, sha256: str) -> None:
    with suppress(OSError):  # the cache is only an optimization
        if entry:
            write_file(entry, sha256.encode())


def _cache_entry(path: Path, cache: Path) -> Path:
    # Every write moves ctime, and unlike mtime it cannot be set back.
    stat = path.stat()
    identity = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return hash_entry(identity, cache)


def has_hash(path: Path, stated: str) -> bool:
    """Returns whether a file has a hash such as `md5:HEX`. None has one of an unknown algorithm."""
    algorithm, _, digits = stated.lower().partition(":")
    try:
        is_blake = algorithm.startswith("blake2b")  # which indexes shorten
        digest = (
            hashlib.blake2b(digest_size=len(digits) // 2) if is_blake else hashlib.new(algorithm)
        )
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
        return digest.hexdigest() == digits
    except (TypeError, ValueError):
        return False


def sha256_among(hashes: Iterable[str]) -> str:
    """Returns the digits of the first SHA-256 among hashes such as `md5:HEX`, or ""."""
    return next((each[7:] for each in hashes if each.startswith("sha256:")), "")
