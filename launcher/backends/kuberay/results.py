"""Reads the few results that a head has saved in a ConfigMap."""

from __future__ import annotations

import io
import tarfile
from pathlib import Path


def unpack_results(archive: bytes) -> dict[str, bytes]:
    """Returns the files in the head's archive, by name."""
    files = {}
    if archive:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                path = Path(member.name)
                contents = tar.extractfile(member) if member.isfile() else None
                if contents and not path.is_absolute() and ".." not in path.parts:
                    files[member.name] = contents.read()
    return files
