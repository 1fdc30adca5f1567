"""Reads the members of an image's layer in one pass, without unpacking it."""

from __future__ import annotations

import hashlib
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, cast

from launcher.build.formats.inspect_pack import READ_ERRORS, READERS, compression_in
from launcher.errors import ArtifactError
from launcher.oci.image import PulledImage, blob_path
from launcher.util.hashing import CHUNK

_BUFFER = 1 << 16  # tarfile copies what is left of its buffer for every header
Visitor = Callable[[int, tarfile.TarInfo, tarfile.TarFile], None]


def read_layer(image: PulledImage, number: int, visit: Visitor) -> None:
    """Calls `visit` with each member's position, the member, and the tar that has its contents.

    Raises ArtifactError if the layer is cut off or damaged.
    """
    layer = image.manifest.layers[number]
    damaged = f"layer {number + 1} of {image.name} is cut off or damaged"
    hint = "the image must be built or pushed again"
    with blob_path(layer.digest, image.cache).open("rb") as file:
        # Media types are often wrong about the compression, so the bytes decide.
        stream = _Hashing(READERS[compression_in(file.peek(8))](file))
        try:
            for position, (member, tar) in enumerate(_members(stream)):
                visit(position, member, tar)
            while stream.read(CHUNK):
                pass
        except BrokenPipeError:  # that is the writer's failure, and not the layer's
            raise
        except READ_ERRORS as error:
            raise ArtifactError(damaged, detail=str(error), hint=hint) from None
    if f"sha256:{stream.digest.hexdigest()}" != image.config.rootfs.diff_ids[number]:
        raise ArtifactError(damaged, detail="it does not match the image's config", hint=hint)


def _members(stream: _Hashing) -> Iterator[tuple[tarfile.TarInfo, tarfile.TarFile]]:
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|", bufsize=_BUFFER) as tar:
        while member := tar.next():
            yield member, tar
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header


class _Hashing:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.digest = hashlib.sha256()

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.digest.update(data)
        return data
