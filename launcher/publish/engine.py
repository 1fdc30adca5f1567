"""Loads an image into Docker or podman, through the Docker SDK."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import docker
import requests

from launcher.build.formats.oci_archive import OciArchive
from launcher.errors import PublishError
from launcher.util.hashing import CHUNK
from launcher.util.progress import step

_FAILURES = (docker.errors.DockerException, requests.RequestException)


def load_image(path: Path) -> str | None:
    """The image's name in the engine, or None if no engine answers."""
    archive = OciArchive(path)
    tag = str(archive.document("manifest.json")[0]["RepoTags"][0])
    engine = _engine()
    if not engine:
        return None
    failure = f"the engine did not load {path}"
    with closing(engine):
        with suppress(*_FAILURES):
            if engine.images.get(tag).id in (archive.blobs[0]["digest"], archive.entry["digest"]):
                return tag
        engine.api.timeout = None  # it is silent while it unpacks gigabytes
        try:
            with step(f"Loading {tag}", path.stat().st_size) as advance:
                # The SDK's own images.load loses the cause of some failures.
                for line in engine.api.load_image(_chunks(path, advance)):
                    if "error" in line:
                        raise PublishError(failure, detail=line["error"])
            engine.images.get(tag)
        except _FAILURES as error:
            raise PublishError(failure, detail=str(error)) from None
    return tag


def _engine() -> Any:
    """What Docker's own settings name, or else podman's usual sockets."""
    with suppress(*_FAILURES):
        return docker.from_env(timeout=10)
    if os.environ.get("DOCKER_HOST"):
        return None
    for folder in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), "/run")):
        with suppress(*_FAILURES):
            return docker.DockerClient(f"unix://{folder}/podman/podman.sock", timeout=10)
    return None


def _chunks(path: Path, advance: Callable[[int], None]) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk
            advance(len(chunk))
