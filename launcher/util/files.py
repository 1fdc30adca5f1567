"""Reads the user's files, and writes launcher's own atomically."""

from __future__ import annotations

import glob
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from launcher.errors import ConfigError
from launcher.util.progress import step

T = TypeVar("T")
# Fields of launcher's own files, which become parts of paths.
Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}$")]
Word = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*\Z")]
TEXT_LIMIT = 1 << 20
_ABANDONED_AFTER_SECONDS = 3600
# So much of a name fits in that of its temporary file, even at four bytes a character.
_NAME_KEPT = 56


def _read_start(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, errors: str = "strict", limit: int = TEXT_LIMIT) -> str:
    """Returns a user's text file, with any byte order mark and line endings normalized.

    Raises ConfigError if it is unreadable, cannot be decoded or is over `limit` bytes.
    """
    data = _read_start(path, limit + 1)
    if len(data) > limit:
        raise ConfigError(f"{path} is over the limit of {limit >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text", hint="save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_ca_file(path: Path) -> str:
    """Returns the certificates in a CA file as clean PEM. The file may be PEM or DER."""
    import ssl

    start = _read_start(path, TEXT_LIMIT)
    try:
        is_der = start.startswith(b"\x30\x82")
        text = ssl.DER_cert_to_PEM_cert(start) if is_der else read_text(path, "replace")
        found = re.findall("-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", text, re.S)
        lines = [[ssl.PEM_HEADER, *body.split(), ssl.PEM_FOOTER, ""] for body in found]
        pem = "".join(map("\n".join, lines))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise ConfigError(f"{path} holds no certificate", hint="the CA's .pem or .crt") from None
    return pem


def invisible_hint(text: str) -> str:
    """Returns a hint if `text` has a non-breaking space, as text from a web page often does."""
    before, found, _ = text.partition("\N{NO-BREAK SPACE}")
    line = before.count("\n") + 1
    return f"retype the spaces on line {line}, which has a non-breaking one" if found else ""


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and renames it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path) as partial:
        yield partial
        os.replace(partial, path)


def partial_beside(path: Path) -> Path:
    """Returns a new temporary path that `clear_partials` knows as one of `path`."""
    return path.with_name(f".{path.name[:_NAME_KEPT]}.{secrets.token_hex(4)}.partial")


@contextmanager
def partial_path(path: Path, begun: Path | None = None) -> Iterator[Path]:
    """Yields `begun` or a new temporary path, and removes it afterwards if it is still there."""
    partial = begun or partial_beside(path)
    try:
        yield partial
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(path: Path) -> None:
    """Removes temporary files that a killed writer of `path` left over an hour ago."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:_NAME_KEPT])}.*.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()


@contextmanager
def waiting_for_lock(file: Path, holder: str) -> Iterator[None]:
    """Holds the lock of `file` inside the block. `holder` says for what it may have to wait."""
    from filelock import FileLock, Timeout  # it imports asyncio, which would slow every command

    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with step(f"Waiting for {holder}"):
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Creates or replaces a file atomically, and creates its folder if needed."""
    with atomic_path(path) as partial:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with open(descriptor, "wb") as file:
            file.write(data)


def write_json(path: Path, value: object, mode: int = 0o666) -> None:
    """Writes `value` atomically as JSON."""
    write_file(path, encode_json(value), mode)


def encode_json(value: object) -> bytes:
    """Returns `value`, which may hold msgspec structs, as indented JSON."""
    # The standard encoder, unlike msgspec's, carries arguments and paths that are not UTF-8.
    return json.dumps(msgspec.to_builtins(value), indent=2).encode() + b"\n"


def read_versioned(path: Path, model: type[T], newest: int, hint: str = "") -> T:
    """Reads a file with `parse_versioned`."""
    return parse_versioned(path.read_bytes(), str(path), model, newest, hint)


def parse_versioned(data: bytes, origin: str, model: type[T], newest: int, hint: str = "") -> T:
    """Converts JSON that launcher stored into `model`.

    Raises ConfigError if it is damaged, or if its format version is above `newest`.
    """
    try:
        document = json.loads(data)
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > newest:
            raise ConfigError(
                f"{origin} has format version {version}; this launcher reads up to {newest}",
                hint="upgrade launcher",
            )
        return msgspec.convert(document, model)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{origin} is damaged: {error}", hint=hint) from None
