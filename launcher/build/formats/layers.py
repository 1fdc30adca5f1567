"""Splits an environment into layers that stay the same when other packages come and go."""

from __future__ import annotations

import csv
import json
import os
import re
from collections import defaultdict
from pathlib import Path

from launcher.build.formats.tarball import Entries
from launcher.build.tree.install import PREFIX, walk
from launcher.util.units import MIB

_MIN_SIZE_FOR_OWN_LAYER = 48 * MIB
_MAX_LAYERS = 60  # overlay file systems stop near 125, and users build on top


def split(root: Path) -> dict[str, Entries]:
    """Returns the layers in order: one for each large package, the rest of conda, and the rest.

    The largest package comes first. An engine reuses a layer only if those below it are unchanged,
    so what changes often goes last.
    """
    owners = _owners(root)
    files: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for name in walk(root):
        path = root / name
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            continue  # each layer gets the parents of its own files
        # Bytecode belongs to the package that owns its source file.
        source = re.sub(r"__pycache__/([^/]+)\.cpython-\d+t?\.pyc$", r"\1.py", name)
        owner = owners.get(source, "")
        files[owner].append(name)
        sizes[owner] += path.lstat().st_size

    by_size = sorted(filter(None, sizes), key=lambda owner: (-sizes[owner], owner))
    large = [owner for owner in by_size if sizes[owner] >= _MIN_SIZE_FOR_OWN_LAYER][:_MAX_LAYERS]
    layers: dict[str, Entries] = {name: {} for name in (*large, "conda: others", "pip: others")}
    for owner, names in files.items():
        shared = "conda: others" if owner.startswith("conda:") else "pip: others"
        layer = layers[owner if owner in large else shared]
        layer.update({f"{PREFIX[1:]}/{name}": root / name for name in names})
    return {name: entries for name, entries in layers.items() if entries}


def _owners(root: Path) -> dict[str, str]:
    """Maps each file's path to the package that installed it, such as `conda: python`."""
    owners = {}
    for record in sorted(root.glob("lib/python*/site-packages/*.dist-info/RECORD")):
        base = record.resolve().parent.parent.relative_to(root.resolve())
        owner = f"pip: {record.parent.name.partition('-')[0]}"
        for row in csv.reader(record.read_text("utf-8", "surrogateescape").splitlines()):
            if row:
                owners[os.path.normpath(base / row[0])] = owner
    for record in sorted(root.glob("conda-meta/*.json")):
        package = json.loads(record.read_bytes())
        for name in (*package["files"], f"conda-meta/{record.name}"):
            owners[name] = f"conda: {package['name']}"
    return owners
