"""Finds the files of an installed tree that several packages install with different contents."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.build.package_records import package_records
from launcher.util.progress import log


class Owner(NamedTuple):
    manager: str  # conda or pip
    name: str
    lost: bool = False  # conda has kept another package's file instead of this one

    def __str__(self) -> str:
        return f"conda's {self.name}" if self.manager == "conda" else self.name


Contested = dict[str, dict[Owner, str]]


def contested(root: Path) -> Contested:
    """Maps the path of each such file, relative to `root`, to each owner's hash of it."""
    claims: dict[str, dict[Owner, str]] = defaultdict(dict)
    for record in package_records(root):
        if record.path in claims:  # pip has installed a conda package again, in the same version
            continue
        for file in record.files:
            if not file.is_folder:
                owner = Owner(record.manager, record.name, lost=file.path != file.intended_path)
                claims[file.intended_path][owner] = file.sha256
    return {
        file: hashes
        for file, hashes in sorted(claims.items())
        if len(hashes) > 1 and not file.endswith(".pyc") and _differ(set(hashes.values()))
    }


def winners(files: Contested, pip_order: Sequence[str]) -> dict[str, Owner]:
    """Returns whose copy of each file is in the tree.

    Conda's packages are installed first, and then pip's in `pip_order`. The last one wins.
    """

    def position(owner: Owner) -> int:
        if owner.manager == "pip" and owner.name in pip_order:
            return pip_order.index(owner.name)
        return -2 if owner.lost else -1

    return {file: max(owners, key=position) for file, owners in files.items()}


def warn(root: Path, files: Contested, winning: Mapping[str, Owner]) -> None:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for file, owners in files.items():
        if not _only_line_ends_differ(root / file, set(owners.values())):
            groups[" and ".join(map(str, owners)), str(winning[file])].append(file)
    for (owners_text, winner), shared in groups.items():
        log.warning(
            "%s own %s, such as %s; the copy from %s is kept\n  try: list only one of them",
            owners_text,
            "the same file" if len(shared) == 1 else f"the same {len(shared)} files",
            shared[0].rpartition("/site-packages/")[2],
            winner,
        )


def _differ(hashes: set[str]) -> bool:
    return len(hashes) > 1 or hashes == {""}


def _only_line_ends_differ(kept: Path, hashes: set[str]) -> bool:
    """Detects a harmless overlap, such as that of two opencensus packages that Ray needs."""
    if kept.suffix != ".py" or not kept.is_file():
        return False
    unix = kept.read_bytes().replace(b"\r\n", b"\n")
    forms = (unix, unix.replace(b"\n", b"\r\n"))
    return hashes <= {hashlib.sha256(form).hexdigest() for form in forms}
