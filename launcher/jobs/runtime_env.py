"""What a Ray job takes along: the working folder as a package, and a requirements file."""

from __future__ import annotations

import hashlib
import os
import re
import zipfile
from pathlib import Path

from launcher.build.file_listing import Listing
from launcher.errors import ConfigError
from launcher.util.files import read_text
from launcher.util.progress import log
from launcher.util.units import MIB

LIMIT = 95 * MIB  # Ray's dashboard takes no request over 100 MiB
_INCLUDE = r"(?:-r|--requirement)[=\s]*(\S.*)"


def write_package(folder: Path, archive: Path) -> str:
    """Returns Ray's name for it, which is the same for the same files."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as package:
        for name in Listing(folder, LIMIT).names():
            path = folder / name
            if (path.is_symlink() and not path.is_file()) or not _is_text(str(name)):
                log.warning("%s is left out: Ray's packages cannot hold it", ascii(str(name)))
                continue
            entry = zipfile.ZipInfo(f"{name}{'/' * path.is_dir()}")
            entry.external_attr = (0o755 if os.access(path, os.X_OK) else 0o644) << 16
            if not path.is_dir() and path.stat().st_size > LIMIT:
                raise ConfigError(f"{path} leads to a file over the limit of 95M")
            package.writestr(
                entry, b"" if path.is_dir() else path.read_bytes(), package.compression
            )
    return f"_ray_pkg_{hashlib.sha256(archive.read_bytes()).hexdigest()[:40]}.zip"


def requirements(path: Path, reading: tuple[Path, ...] = ()) -> list[str]:
    """Its lines for pip, with those of the files that it includes."""
    lines = []
    for line in re.sub(r"(?m)(^|\s)#.*", "", read_text(path)).replace("\\\n", " ").split("\n"):
        if included := re.fullmatch(_INCLUDE, line := line.strip()):
            other = (path.parent / included[1].strip("'\"")).resolve()
            lines += [] if other in reading else requirements(other, (*reading, path.resolve()))
        elif line:
            lines.append(line)
    return lines


def _is_text(name: str) -> bool:
    return "\\" not in name and not re.search("[\ud800-\udfff]", name)
