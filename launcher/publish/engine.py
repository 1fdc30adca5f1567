"""Loads an image into Docker or podman, through the Docker SDK."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import docker
import requests

from launcher.build.formats.oci_archive import OciArchive
from launcher.errors import PublishError
from launcher.util.hashing import CHUNK
from launcher.util.progress import Advance, step

_ENGINE_ERRORS = (docker.errors.DockerException, requests.RequestException)


def load_image(path: Path) -> str | None:
    """Loads an OCI archive, and returns the image's tag, or None if no engine is running."""
    archive = OciArchive(path)
    tag = str(archive.document("manifest.json")[0]["RepoTags"][0])
    engine = _connect()
    if not engine:
        return None
    failure = f"the engine did not load {path}"
    with closing(engine):
        with suppress(*_ENGINE_ERRORS):
            if engine.images.get(tag).id in (archive.blobs[0]["digest"], archive.entry["digest"]):
                return tag
        engine.api.timeout = None  # the engine sends nothing while it unpacks gigabytes
        try:
            with step(f"Loading {tag}", path.stat().st_size) as advance:
                # The SDK's own images.load loses the cause of some failures.
                for line in engine.api.load_image(_chunks(path, advance)):
                    if "error" in line:
                        raise PublishError(failure, detail=line["error"])
                    # Docker's containerd store reports this as progress, and then succeeds.
                    if "Error unpacking image" in line.get("stream", ""):
                        raise PublishError(failure, detail=line["stream"])
            engine.images.get(tag)
        except _ENGINE_ERRORS as error:
            raise PublishError(failure, detail=str(error)) from None
    return tag


def _connect() -> Any:
    """Returns a client for the engine in Docker's settings, or else for podman, or None."""
    with suppress(*_ENGINE_ERRORS):
        return docker.from_env(timeout=10)
    if os.environ.get("DOCKER_HOST"):
        return None
    for folder in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), "/run")):
        with suppress(*_ENGINE_ERRORS):
            return docker.DockerClient(f"unix://{folder}/podman/podman.sock", timeout=10)
    return None


def _chunks(path: Path, advance: Advance) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk
            advance(len(chunk))
