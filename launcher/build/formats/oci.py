"""Writes an image as one tar file that is both an OCI layout and a `docker save` archive."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from launcher.build import toolbox
from launcher.build.artifact import CONTENTS_NAME, Contents
from launcher.build.formats import layers
from launcher.build.formats.inspect_pack import compression_in
from launcher.build.formats.rootfs import ACTIVATION, USER_ID, Image
from launcher.build.formats.tarball import Entries, Tarball, compressing, size_of
from launcher.config.platform import TARGET
from launcher.oci.image import PulledImage, blob_path
from launcher.util.files import atomic_path, write_file
from launcher.util.hashing import remember, sha256_of
from launcher.util.progress import step

_TYPE = "application/vnd.oci.image"
# Container runtimes put the host's GPU driver in these folders, or in /usr/lib64.
_DRIVER_FOLDERS = (
    "/usr/local/nvidia/lib",
    "/usr/local/nvidia/lib64",
    f"/usr/lib/{TARGET.gnu_triplet}",
)
_CREATED = "1980-01-01T00:00:00Z"


@dataclass(frozen=True)
class _Layer:
    name: str  # empty for a layer of the base
    diff_id: str  # the SHA-256 of the uncompressed tar file
    digest: str  # the SHA-256 of the compressed one
    path: Path
    unpacked_size: int
    compression: str = "gzip"

    @property
    def descriptor(self) -> dict[str, object]:
        kind = "layer.v1.tar" if self.compression == "none" else f"layer.v1.tar+{self.compression}"
        return _descriptor(kind, self.digest, self.path.stat().st_size)


def write_oci(image: Image, output: Path, cache: Path) -> Contents:
    """Writes the image to `output`, and returns its contents with the image's digest."""
    parts = {"system": image.system, **layers.split(image.environment)}
    if image.base:
        parts = {name: image.base.own_folders() | entries for name, entries in parts.items()}
    with step(f"Writing {len(parts)} image layers", sum(map(size_of, parts.values()))) as advance:
        written = _layers_of(image.base.image) if image.base else []
        for name, entries in parts.items():
            written.append(_write_layer(name, entries, cache))
            advance(size_of(entries))

    config = _encode(_config(image, written))
    manifest = _encode(
        {
            "schemaVersion": 2,
            "mediaType": f"{_TYPE}.manifest.v1+json",
            "config": _descriptor("config.v1+json", _sha256(config), len(config)),
            "layers": [layer.descriptor for layer in written],
            "annotations": image.labels,
        }
    )
    contents = msgspec.structs.replace(
        image.contents,
        format="oci",
        compression="gzip",
        unpacked_size=0 if image.base else sum(layer.unpacked_size for layer in written),
        image_digest=f"sha256:{_sha256(manifest)}",
    )
    tag = f"localhost/{re.sub(r'[^a-z0-9]+', '-', contents.name.lower()).strip('-')}:latest"
    index_entry = _descriptor("manifest.v1+json", _sha256(manifest), len(manifest)) | {
        "platform": {"architecture": TARGET.oci_architecture, "os": "linux"},
        "annotations": {"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": tag},
    }
    docker_manifest = {
        "Config": f"blobs/sha256/{_sha256(config)}",
        "RepoTags": [tag],
        "Layers": [f"blobs/sha256/{layer.digest}" for layer in written],
    }
    with output.open("wb") as file:
        archive = Tarball(file)
        archive.add_file("oci-layout", _encode({"imageLayoutVersion": "1.0.0"}))
        archive.add_file("index.json", _encode({"schemaVersion": 2, "manifests": [index_entry]}))
        archive.add_file("manifest.json", _encode([docker_manifest]))
        archive.add_file(CONTENTS_NAME, msgspec.json.encode(contents))
        archive.add_folder("blobs")
        archive.add_folder("blobs/sha256")
        for blob in (manifest, config):
            archive.add_file(f"blobs/sha256/{_sha256(blob)}", blob)
        for digest, path in {layer.digest: layer.path for layer in written}.items():
            archive.add(path, f"blobs/sha256/{digest}")
        archive.finish()
    return contents


def _layers_of(base: PulledImage) -> list[_Layer]:
    """Returns a base's layers as they are, so that whoever has them need not pull them."""
    found = []
    for layer, diff_id in zip(base.manifest.layers, base.config.rootfs.diff_ids, strict=True):
        path = blob_path(layer.digest, base.cache)
        with path.open("rb") as file:
            compression = compression_in(file.read(8))
        found.append(_Layer("", diff_id.removeprefix("sha256:"), path.name, path, 0, compression))
    return found


def _config(image: Image, written: list[_Layer]) -> dict[str, object]:
    base = image.base.image.whole_config() if image.base else {}
    history = base.get("history") or [{} for layer in written if not layer.name]
    history += [{"created": _CREATED, "created_by": layer.name} for layer in written if layer.name]
    return {
        "architecture": TARGET.oci_architecture,
        "os": "linux",
        "created": _CREATED,
        "config": _settings_on(base.get("config") or {}, image) if base else _own_settings(image),
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer.diff_id}" for layer in written]},
        "history": history,
    }


def _settings_on(base: dict[str, Any], image: Image) -> dict[str, object]:
    return base | {
        "Env": [f"{name}={value}" for name, value in image.variables.items()],
        "Entrypoint": image.entry_point,
        "Labels": (base.get("Labels") or {}) | image.labels,
    }


def _own_settings(image: Image) -> dict[str, object]:
    variables = {
        # Any UID may run this, with no passwd entry and only /tmp to write to.
        "HOME": "/tmp",
        "USER": "ray",
        # KubeRay replaces the entry point with `bash -c`, which reads this file.
        "BASH_ENV": ACTIVATION,
    }
    if cuda := image.contents.cuda:
        variables |= {
            "NVIDIA_VISIBLE_DEVICES": "all",
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
            "NVIDIA_REQUIRE_CUDA": f"cuda>={cuda.partition('.')[0]}.0",
            "LD_LIBRARY_PATH": ":".join(_DRIVER_FOLDERS),
        }
    return {
        "User": f"{USER_ID}:0",
        "Env": [f"{name}={value}" for name, value in (variables | image.variables).items()],
        "Entrypoint": image.entry_point,
        "Cmd": ["bash"],
        "WorkingDir": "/tmp",
        "Labels": image.labels,
    }


def _write_layer(name: str, entries: Entries, cache: Path) -> _Layer:
    """Compresses a layer into the cache, unless an earlier build has done so.

    The cache key is the hash of the uncompressed layer, because hashing is much faster than
    compressing.
    """
    hashing = _HashingSink()
    measured = Tarball(hashing)
    measured.add_all(entries)
    measured.finish()
    diff_id = hashing.digest.hexdigest()

    tools = toolbox.installed("tools", cache)
    path = cache / "layers" / tools.name / f"{diff_id}.tar.gz"
    digest_file = path.with_suffix(".sha256")
    if not (
        digest_file.exists() and path.exists() and sha256_of(path, cache) == digest_file.read_text()
    ):
        # pigz's output is the same for any number of threads above one.
        command = [f"{tools}/bin/pigz", "-4", "--no-name", "--no-time", "--processes", "4"]
        with atomic_path(path) as partial:
            with partial.open("wb") as file, compressing(command, path, file) as tarball:
                tarball.add_all(entries)
            digest = sha256_of(partial)
        remember(path, digest, cache)
        write_file(digest_file, digest.encode())
    return _Layer(name, diff_id, digest_file.read_text(), path, measured.unpacked_size)


class _HashingSink:
    """A stream that hashes what is written to it, and keeps nothing else."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, data: bytes, /) -> None:
        self.digest.update(data)


def _descriptor(kind: str, digest: str, size: int) -> dict[str, object]:
    return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
