"""Finds the files of an installed tree that several packages install with different contents."""

from __future__ import annotations

import base64
import csv
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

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
    for file, owner, sha256 in _conda_files(root):
        claims[file][owner] = sha256
    for record in sorted(
        {r.resolve() for r in root.glob("lib/*/site-packages/*.dist-info/RECORD")}
    ):
        inside = record.relative_to(root.resolve())
        if str(inside) not in claims:  # else it is a conda package's
            for file, owner, sha256 in _pip_files(record, inside.parents[1]):
                claims[file][owner] = sha256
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


def _conda_files(root: Path) -> Iterator[tuple[str, Owner, str]]:
    for path in sorted(root.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        for entry in record["paths_data"]["paths"]:
            if entry.get("path_type") != "directory":
                owner = Owner("conda", record["name"], lost="original_path" in entry)
                yield entry.get("original_path", entry["_path"]), owner, entry.get("sha256", "")


def _pip_files(record: Path, library: Path) -> Iterator[tuple[str, Owner, str]]:
    owner = Owner("pip", canonicalize_name(record.parent.name.partition("-")[0]))
    for row in filter(None, csv.reader(record.read_text("utf-8", "surrogateescape").splitlines())):
        algorithm, _, digest = "".join(row[1:2]).partition("=")
        is_sha256 = algorithm == "sha256" and len(digest) == 43
        sha256 = base64.urlsafe_b64decode(f"{digest}=").hex() if is_sha256 else ""
        yield os.path.normpath(f"{library}/{row[0]}"), owner, sha256
