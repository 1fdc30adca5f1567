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
CONTENTS_NAME = "launcher.json"  # stored inside an image, in case its manifest is lost
FIRST_RAY_WITH_TOKENS = "2.52"
# The magic number of a zstd "skippable frame", whose contents every decompressor ignores.
UNPACKER_MAGIC = struct.pack("<I", 0x184D2A5C)


class Package(msgspec.Struct, frozen=True):
    """One package that is installed in an artifact.

    Attributes:
        name: The package's name.
        version: Its version.
        source: Where it came from: `conda`, `pip`, or `base` for a base image.
    """

    name: str
    version: str
    source: str


class Part(msgspec.Struct, frozen=True):
    """One piece of a released artifact that was too large to publish as one file.

    Attributes:
        name: The piece's file name, such as `ray-cuda.sif.part1`.
        size: Its size, in bytes.
        sha256: Its SHA-256, in hexadecimal.
    """

    name: Word
    size: int
    sha256: Sha256


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `Manifest` that are known before the artifact's file is written."""

    version: int = MANIFEST_VERSION
    name: str
    format: Literal["pack", "sif", "oci"]
    compression: Literal["", "none", "gzip", "zstd", "bzip2", "xz"] = ""
    unpacked_size: int = 0
    python: str = ""
    ray: str = ""
    cuda: str | None = None
    lock: str | None = None
    image_digest: str | None = None
    packages: tuple[Package, ...] = ()
    glibc: str = ""

    def stamped(self, sha256: str, size: int) -> Manifest:
        """Returns the manifest of a file that has these contents and this hash and size."""
        fields = {name: getattr(self, name) for name in Contents.__struct_fields__}
        return Manifest(**fields, sha256=sha256, size=size)


class Manifest(Contents, frozen=True, kw_only=True):
    """What an artifact holds. It is stored beside the artifact, with `.json` added to the name.

    Attributes:
        version: The version of the manifest's format.
        name: The environment's name.
        format: `pack` for a conda-pack tarball, `sif` for an Apptainer image, or `oci` for an OCI
            archive.
        compression: `gzip`, `zstd`, `bzip2`, `xz` or `none`. It is empty if it is not known.
        unpacked_size: The space that its files take when unpacked, in bytes, or 0 if that is not
            known.
        python: The version of Python. It is empty if it is not known.
        ray: The version of Ray. It is empty if it is not known.
        cuda: The version of CUDA, or None if no CUDA package was found.
        lock: The digest of the lock that it was built from, or None if it had no lock.
        image_digest: The digest of an OCI image, or of the one that a SIF was converted from.
            Otherwise None.
        packages: The packages that are installed in it, as far as they are known.
        glibc: The oldest glibc that it runs on. It is empty unless its lock needs one newer than
            2.28.
        sha256: The file's SHA-256, in hexadecimal.
        size: The file's size, in bytes.
        parts: The pieces that a release split the file into, in order. It is empty if the file is
            whole.
    """

    sha256: Sha256
    size: int
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Artifact:
    """A built environment in one file: a tarball, a SIF or an OCI archive.

    Attributes:
        path: The file's path. For an artifact at a site, it is a path on that site.
        manifest: What the file holds, with its size and hash.
    """

    path: Path
    manifest: Manifest

    def copy_to(self, target: Path, cache: Path) -> Artifact:
        """Copies the file and its manifest. A file that is already identical is left as it is.

        Args:
            target: The path of the copy.
            cache: launcher's cache folder, where the hashes of files are remembered.

        Returns:
            The copy.

        Raises:
            ArtifactError: The bytes that were read do not match the manifest's hash.
        """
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
    """Wraps the decompressor's tar file in a skippable frame, for the start of a tarball."""
    return UNPACKER_MAGIC + struct.pack("<I", len(tar)) + tar


def manifest_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def has_tokens(ray: str) -> bool:
    """Returns whether this version of Ray supports token authentication."""
    return release_of(ray) >= release_of(FIRST_RAY_WITH_TOKENS)


def check_against(manifest: Manifest, file: str, size: int, hashed: Callable[[], str]) -> None:
    """Raises ArtifactError unless a file matches its manifest.

    `hashed` returns the file's SHA-256. That is slow, so the size is checked first.
    """
    hint = "copy or build it again"
    if size < manifest.size:
        detail = f"it has {size:,} bytes, and its manifest says {manifest.size:,}"
        raise ArtifactError(f"{file} is cut off", detail=detail, hint=hint)
    if (sha256 := hashed()) != manifest.sha256:
        detail = f"its SHA-256 is {sha256}\nits manifest says {manifest.sha256}"
        raise ArtifactError(f"{file} has been altered", detail=detail, hint=hint)
