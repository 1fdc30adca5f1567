"""A builder for Linux, put together on any machine: a Python, launcher's libraries and its code."""

from __future__ import annotations

import tarfile
import tempfile
from pathlib import Path

from launcher.build import toolbox
from launcher.config.platform import TARGET
from launcher.util import paths
from launcher.util.files import atomic_path
from launcher.util.progress import step

# A build needs none of these, and ncurses has names that a Mac's disk cannot tell apart.
_SPARE_PACKAGES = {"ncurses", "readline", "tk", "icu", "pip", f"ld_impl_{TARGET.conda_subdir}"}
_SPARE_FILES = ("include", "share", "man", "conda-meta", "*.a", "__pycache__", "idlelib")


def python_digest() -> str:
    return toolbox.recipe("builder")[1].digest[:16]


def python_archive(cache: Path) -> Path:
    """Nothing in it is run here. Python finds its own files wherever it is unpacked."""
    from launcher.build.conda import solve as conda
    from launcher.build.pip import install as pip

    archive = cache / "tools" / f"builder-{python_digest()}.tar.gz"
    if archive.exists():
        return archive
    spec, lock = toolbox.recipe("builder")
    with (
        step("Putting a builder together for the login node"),
        atomic_path(archive) as partial,
        tempfile.TemporaryDirectory(dir=archive.parent) as work,
    ):
        packages = [package for package in lock.conda if package.name not in _SPARE_PACKAGES]
        conda.install(spec, packages, Path(work, "python"), "/opt/builder", cache)
        pip.install(spec, lock, Path(work, "python"), cache, foreign=True)
        with tarfile.open(partial, "w:gz", compresslevel=3) as tar:
            tar.add(Path(work, "python"), ".", filter=_needed)
    return archive


def own_files() -> dict[str, bytes]:
    """This very launcher, laid out as its wheel is."""
    code = (file for file in paths.PACKAGE.rglob("*.py"))
    files = {f"launcher/{file.relative_to(paths.PACKAGE)}": file for file in code}
    for file in filter(Path.is_file, paths.shipped("images").rglob("*")):
        files[f"launcher/data/images/{file.relative_to(paths.shipped('images'))}"] = file
    return {name: file.read_bytes() for name, file in files.items()}


def _needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    name = Path(member.name)
    ours = "site-packages" not in name.parts or name.name == "__pycache__"
    return None if ours and any(name.match(spare) for spare in _SPARE_FILES) else member
