"""How an input is kept, on which its sender and the nodes must agree. See docs/formats.md.

Small files travel together, as a piece that is a tar. A large file is a piece by itself.
"""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Iterable, Sequence, TypedDict

from .constants import MIB

FOLDER = "inputs"  # of a site's folder, with a subfolder for each hash
SLICE = 16 * MIB  # a large file is hashed and sent in slices of this size
# A node is given the time to copy an input even from slow storage.
_SLOWEST_BYTES_PER_SECOND = 20 * MIB
_SLOWEST_FILES_PER_SECOND = 500
_MEAN_PADDING = 2048  # of a file on a disk


class Input(TypedDict):
    """The keys of an input that the agent reads. launcher/config/plan.py defines them all."""

    name: str
    is_local: bool
    relative: str
    sha256: str
    size: int
    files: int
    path: str
    commit: str
    hub_folder: str
    hub_revision: str


class Part(TypedDict):
    """One piece's share of an input."""

    piece: str
    file: str  # the path of a large file, or "" for a tar
    left_out: list[str]  # the members of the tar that have since been changed or deleted


class StoredInput:
    """One version of an input, under a site's folder or a node's."""

    def __init__(self, root: Path, sha256: str) -> None:
        self.folder = root / FOLDER / sha256
        self.files = self.folder / "files"
        self.parts = self.folder / "parts.json"
        self.seal = self.folder / "seal"  # whatever is newer than this has been changed


def large_file_hash(slice_hashes: Iterable[str], is_executable: bool) -> str:
    """Returns the name of a large file's piece. Copies are hard links, and so share its mode."""
    words = ["program" if is_executable else "file", *slice_hashes]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def tar_options(left_out: Sequence[str]) -> list[str]:
    """Returns the options of `tar` that unpack a part. A site's purge would go by old dates."""
    exclusions = [f"--exclude={name}" for name in left_out]
    return ["-xm", "--no-same-owner", "--anchored", "--no-wildcards", *exclusions]


def room_for(inputs: Iterable[Input]) -> int:
    """Estimates the bytes that copies of these inputs take."""
    return sum(each["size"] + each["files"] * _MEAN_PADDING for each in inputs)


def copying_seconds(inputs: Iterable[Input]) -> int:
    """Returns the time that a node gets for copying these inputs, beyond its usual deadline."""
    return sum(
        each["size"] // _SLOWEST_BYTES_PER_SECOND + each["files"] // _SLOWEST_FILES_PER_SECOND
        for each in inputs
    )
