"""A job's working folder, as the zip file that Ray's runtime environment takes."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from launcher.build.file_listing import Listing
from launcher.errors import ConfigError
from launcher.util.progress import log
from launcher.util.units import MIB

LIMIT = 95 * MIB  # Ray's dashboard takes no request over 100 MiB


class Package(NamedTuple):
    """A working folder as a zip file."""

    folder: Path
    file: Path
    name: str


@contextmanager
def packaged(listing: Listing) -> Iterator[Package]:
    with tempfile.TemporaryDirectory(prefix="launcher-package-") as work:
        file = Path(work, "package.zip")
        yield Package(listing.folder, file, write_package(listing, file))


def write_package(listing: Listing, archive: Path) -> str:
    """Zips the files into `archive`, and returns the package name, a hash of the contents."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as package:
        for name in listing.names():
            path = listing.folder / name
            if (path.is_symlink() and not path.is_file()) or not _is_portable_name(str(name)):
                log.warning("%s is left out: Ray's packages cannot hold it", ascii(str(name)))
                continue
            entry = zipfile.ZipInfo(f"{name}/" if path.is_dir() else str(name))
            entry.external_attr = (0o755 if os.access(path, os.X_OK) else 0o644) << 16
            if not path.is_dir() and path.stat().st_size > LIMIT:
                raise ConfigError(f"{path} leads to a file over the limit of 95M")
            data = b"" if path.is_dir() else path.read_bytes()
            package.writestr(entry, data, package.compression)
    return f"_ray_pkg_{hashlib.sha256(archive.read_bytes()).hexdigest()[:40]}.zip"


def _is_portable_name(name: str) -> bool:
    """Returns whether a file name is valid UTF-8 and has no backslash."""
    return "\\" not in name and not re.search("[\ud800-\udfff]", name)
