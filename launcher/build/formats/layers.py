"""Divides packages into layers that stay the same when other packages come and go."""

from __future__ import annotations

import zlib
from collections import defaultdict

from launcher.build.tree.packages import PackageFiles
from launcher.util.units import MIB

_MIN_SIZE_FOR_OWN_LAYER = 48 * MIB
_MAX_LAYERS = 60  # overlay file systems stop near 125, and users build on top
# A small package is compressed and pushed again with the others of its layer.
_SHARED_LAYERS = {"conda": 2, "pip": 8}


def split(packages: list[PackageFiles]) -> dict[str, list[PackageFiles]]:
    """Returns the layers in order: one for each large package, then conda's others, then pip's.

    `packages` has the largest first. An engine reuses a layer only if those below it are
    unchanged, so what changes often goes last.
    """
    own: dict[str, list[PackageFiles]] = {}
    shared = defaultdict(list)
    for package in packages:
        if not package.name:
            shared["the rest"].append(package)
        elif package.size >= _MIN_SIZE_FOR_OWN_LAYER and len(own) < _MAX_LAYERS:
            own[package.name] = [package]
        else:
            manager = package.name.partition(":")[0]
            number = zlib.crc32(ascii(package.name).encode()) % _SHARED_LAYERS[manager]
            shared[f"{manager}: others {number + 1}"].append(package)
    return own | dict(sorted(shared.items()))
