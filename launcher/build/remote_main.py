"""Runs a build on a login node for a remote client, and reports to it in lines of JSON."""

from __future__ import annotations

import json
import logging
import re
import socket
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from launcher.build import builder
from launcher.build.lock.lockfile import Lock
from launcher.build.spec.environment import Kind, Line, Spec
from launcher.build.spec.requirements import PipSection, ProjectRules
from launcher.errors import BuildError, LauncherError
from launcher.util.files import write_json
from launcher.util.progress import log

WHEELS = "wheels"
_NO_NETWORK = r"(?i)dns error|lookup address|error sending request|unreachable|connection refused"


class BuildOrder(msgspec.Struct, frozen=True):
    """What the client sends: a parsed spec, its lock, and the paths on the login node to use."""

    file: str
    name: str
    channels: tuple[str, ...]
    conda: tuple[Line, ...]
    pip_options: list[str]
    kind: Kind
    project_rules: ProjectRules
    variables: dict[str, str]
    lock: Lock
    format: str
    cache: str
    artifacts: str  # the folder for the result, which is named after its SHA-256
    receipt: str  # the file for the result's manifest, which is written last


class IndexUnreachableError(BuildError):
    """No package index answers."""


def main() -> None:
    """Builds the order in the folder that is the first argument."""
    folder = Path(sys.argv[1])
    order = msgspec.convert(json.loads((folder / "order.json").read_bytes()), BuildOrder)
    log.addHandler(_SendToClient())
    log.setLevel(logging.INFO)
    try:
        _build(order, folder)
    except LauncherError as error:
        offline = isinstance(error, IndexUnreachableError) or bool(
            re.search(_NO_NETWORK, error.detail)
        )
        _send(error=error.message, detail=error.detail, hint=error.hint, offline=offline)
    except OSError as error:
        _send(error=str(error), detail="", hint="", offline=False)


def _build(order: BuildOrder, folder: Path) -> None:
    cache = Path(order.cache)
    spec = Spec(
        path=Path(order.file),
        name=order.name,
        channels=order.channels,
        conda=order.conda,
        pip=PipSection(folder, options=order.pip_options, project=order.project_rules),
        variables=order.variables,
        kind=order.kind,
    )
    if not (cache / "builds" / builder.build_key(spec, order.lock)).exists():
        _require_index(spec, order.lock, cache)
    built = builder.build(spec, order.lock, cache, order.format)
    built.copy_to(Path(order.artifacts, built.manifest.sha256), cache)
    write_json(Path(order.receipt), built.manifest)


def _require_index(spec: Spec, lock: Lock, cache: Path) -> None:
    """Fails early if the conda channel of the first uncached package cannot be reached.

    A firewall that drops packets would otherwise cost minutes of retries.
    """
    from launcher.build.conda.solve import Channels

    def is_cached(file: str) -> bool:
        return (cache / "conda" / file.removesuffix(".conda").removesuffix(".tar.bz2")).exists()

    missing = (package for package in lock.conda if not is_cached(package.file))
    url = urlsplit(next((Channels(spec).url(package) for package in missing), ""))
    has_proxy = urllib.request.getproxies().keys() - {"no"}
    if url.scheme in ("http", "https") and not has_proxy:
        try:
            socket.create_connection(
                (url.hostname, url.port or _default_port(url.scheme)), 15
            ).close()
        except OSError as error:
            raise IndexUnreachableError(
                "", detail=f"{url.hostname}: {error.strerror or error}"
            ) from None


def _default_port(scheme: str) -> int:
    return 443 if scheme == "https" else 80


class _SendToClient(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(level=record.levelno, text=record.getMessage())


def _send(**message: object) -> None:
    with suppress(OSError):  # the client has lost its connection, and will ask again
        print(json.dumps(message), flush=True)
