"""Reads the lists of files that conda and pip keep for each package of an installed tree."""

from __future__ import annotations

import base64
import csv
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.utils import canonicalize_name


class ListedFile(NamedTuple):
    """One entry of a package's list. Its paths are relative to the tree."""

    path: str
    intended_path: str  # differs if conda has kept another package's file there
    sha256: str  # empty if the list does not give it
    is_folder: bool = False


class PackageRecord(NamedTuple):
    manager: Literal["conda", "pip"]
    name: str
    path: str  # of the list itself, relative to the tree
    files: list[ListedFile]


def package_records(root: Path) -> Iterator[PackageRecord]:
    """Yields conda's packages and then pip's, in an order that depends only on names."""
    from_conda: set[str] = set()
    for file in sorted(root.glob("conda-meta/*.json")):
        record = _conda_record(file)
        from_conda.update(listed.path for listed in record.files)
        yield record
    real_root = root.resolve()
    pip_lists = {file.resolve() for file in root.glob("lib/*/site-packages/*.dist-info/RECORD")}
    for file in sorted(pip_lists):
        inside = file.relative_to(real_root)
        # A conda package has such a list too, unless pip has replaced it with one of its own.
        # uv is told to leave no INSTALLER file, which tells the two apart.
        if str(inside) not in from_conda or not file.with_name("INSTALLER").exists():
            yield _pip_record(file, inside)


def _conda_record(file: Path) -> PackageRecord:
    package = json.loads(file.read_bytes())
    # The records of a user's own environment may have no paths_data.
    details = {entry["_path"]: entry for entry in package.get("paths_data", {}).get("paths", [])}
    files = []
    for path in package["files"]:
        entry = details.get(path, {})
        intended_path = entry.get("original_path", path)
        is_folder = entry.get("path_type") == "directory"
        files.append(ListedFile(path, intended_path, entry.get("sha256", ""), is_folder))
    return PackageRecord("conda", package["name"], f"conda-meta/{file.name}", files)


def _pip_record(file: Path, inside: Path) -> PackageRecord:
    library = inside.parents[1]
    files = []
    for row in filter(None, csv.reader(file.read_text("utf-8", "surrogateescape").splitlines())):
        path = os.path.normpath(f"{library}/{row[0]}")
        algorithm, _, digest = "".join(row[1:2]).partition("=")
        is_sha256 = algorithm == "sha256" and len(digest) == 43
        sha256 = base64.urlsafe_b64decode(f"{digest}=").hex() if is_sha256 else ""
        files.append(ListedFile(path, path, sha256))
    name = canonicalize_name(file.parent.name.partition("-")[0])
    return PackageRecord("pip", name, str(inside), files)
