"""Reads the requirements file of `submit --pip`, which Ray installs for one job."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from launcher.build.spec.requirements import PipSection
from launcher.util.files import read_text


def requirements(path: Path) -> list[str]:
    """Returns the lines of a requirements file, with each `-r` replaced by that file's lines."""
    reader = _VerbatimRequirements(path.parent)
    if path.is_file():
        reader.include(path, "--pip")
        return reader.requirements
    # The reader takes only regular files, and `--pip <(pip freeze)` gives a pipe.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        copy.write(read_text(path))
        copy.flush()
        return requirements(Path(copy.name))


class _VerbatimRequirements(PipSection):
    """Keeps lines as they are written, since the cluster's pip accepts more than a build does."""

    def add(self, text: str, where: str, base: Path, constraint: bool = False) -> None:
        line = re.sub(r"(^|\s)#.*", "", text).strip()
        if line.startswith(("-r", "--requirement")):
            super().add(line, where, base)
        elif line:
            self.requirements.append(line)
