"""Adds folders to the import path of an image's own Python, for any user and under `python -I`."""

from __future__ import annotations

from launcher.build.foreign.facts import Python
from launcher.build.formats.tarball import Entries, Text

# Puts a folder before the image's installed packages. In a .pth file, this must be one line.
_ADD_FOLDER = (
    "import site, sys; "
    'first = next(n for n, folder in enumerate(sys.path) if folder.endswith("-packages")); '
    "sys.path.insert(first, {folder!a}); site.addsitedir({folder!a})\n"
)


def path_file(python: Python, *ours: str) -> Entries:
    """Returns a .pth file that adds our folders, and after them the Python's `other_folders`."""
    folders = [*ours, *python.other_folders]
    if not folders or not python.site_folders:
        return {}
    text = "".join(_ADD_FOLDER.format(folder=folder) for folder in reversed(folders))
    return {f"{python.site_folders[0][1:]}/launcher-environment.pth": Text(text)}
