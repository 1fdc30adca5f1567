"""An artifact on disk, and the manifest that describes it."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from launcher.build.lock.lockfile import Sha256, Word
from launcher.errors import ArtifactError
from launcher.node.constants import release_of
from launcher.util.files import atomic_path, clear_partials, write_json
from launcher.util.hashing import CHUNK, remember, sha256_of
from launcher.util.progress import step

MANIFEST_VERSION = 1
SUFFIXES = {"pack": ".tar.zst", "sif": ".sif", "oci": ".oci.tar"}
CONTENTS_NAME = "launcher.json"  # inside an image, so that it is known without its manifest
FIRST_RAY_WITH_TOKENS = "2.52"
# One of zstd's "skippable frame" numbers: any zstd passes over what follows it.
UNPACKER_MAGIC = struct.pack("<I", 0x184D2A5C)


class Package(msgspec.Struct, frozen=True):
    name: str
    version: str
    source: str  # conda or pip


class Part(msgspec.Struct, frozen=True):
    """A piece of a released file that was too large to attach whole."""

    name: Word
    size: int
    sha256: Sha256


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    """What an artifact holds. A text that is empty is not known."""

    version: int = MANIFEST_VERSION
    name: str
    format: Literal["pack", "sif", "oci"]
    compression: Literal["", "none", "gzip", "zstd", "bzip2", "xz"] = ""
    unpacked_size: int = 0
    python: str = ""
    ray: str = ""
    cuda: str | None = None
    lock: str | None = None  # the lock's digest
    image_digest: str | None = None
    packages: tuple[Package, ...] = ()
    glibc: str = ""  # the oldest that it runs on, if that is newer than usual

    def stamped(self, sha256: str, size: int) -> Manifest:
        facts = {name: getattr(self, name) for name in Contents.__struct_fields__}
        return Manifest(**facts, sha256=sha256, size=size)


class Manifest(Contents, frozen=True, kw_only=True):
    sha256: Sha256
    size: int
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest

    def copy_to(self, target: Path, cache: Path) -> Artifact:
        """Copies the file and its manifest, unless the same bytes are there already."""
        clear_partials(target)
        if not (target.exists() and sha256_of(target, cache) == self.manifest.sha256):
            with atomic_path(target) as partial:
                self._copy_checked(partial)
                manifest_path(target).unlink(missing_ok=True)
            remember(target, self.manifest.sha256, cache)
        write_json(manifest_path(target), self.manifest)
        return Artifact(target, self.manifest)

    def _copy_checked(self, target: Path) -> None:
        digest = hashlib.sha256()
        with (
            step(f"Copying {self.path.name} to {target.parent}", self.manifest.size) as advance,
            self.path.open("rb") as source,
            target.open("wb") as copy,
        ):
            while chunk := source.read(CHUNK):
                digest.update(chunk)
                advance(copy.write(chunk))
        if digest.hexdigest() != self.manifest.sha256:
            raise ArtifactError(f"{self.path} changed while it was being copied")


def unpacker_frame(tar: bytes) -> bytes:
    return UNPACKER_MAGIC + struct.pack("<I", len(tar)) + tar


def manifest_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def has_tokens(ray: str) -> bool:
    return release_of(ray) >= release_of(FIRST_RAY_WITH_TOKENS)


def check_against(manifest: Manifest, file: str, size: int, hashed: Callable[[], str]) -> None:
    hint = "copy or build it again"
    if size < manifest.size:
        detail = f"it has {size:,} bytes, and its manifest says {manifest.size:,}"
        raise ArtifactError(f"{file} is cut off", detail=detail, hint=hint)
    if (sha256 := hashed()) != manifest.sha256:
        detail = f"its SHA-256 is {sha256}\nits manifest says {manifest.sha256}"
        raise ArtifactError(f"{file} has been altered", detail=detail, hint=hint)
