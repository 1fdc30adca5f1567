"""Installs the pip packages that a lock has gained, for the nodes to keep beside the others."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from launcher.build import builder
from launcher.build.file_tree import FileTree
from launcher.build.lock.lockfile import Lock
from launcher.build.pip import install as pip
from launcher.build.spec.environment import Spec
from launcher.build.tree.packages import walk
from launcher.node.protocol.trees import Scanner
from launcher.util.progress import step
from launcher.util.text import shortened

# A package would look for any other data under the environment's own prefix.
_DATA_THAT_CAN_MOVE = re.compile(
    r"(share/(doc|licenses|man|jupyter|icons|applications)|etc/jupyter)/"
)
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!/.*/python[\d.]*\n")


def install_added(
    spec: Spec, lock: Lock, names: Collection[str], work: Path, cache: Path
) -> FileTree | None:
    """Returns their files as one folder for sys.path, or None if they cannot be kept apart."""
    added = replace(lock, pip=tuple(package for package in lock.pip if package.name in names))
    built = [package.name for package in added.pip if not package.is_wheel]
    rules = spec.pip
    if any(
        not rules.is_isolated(each) or each in rules.project.seeing_environment for each in built
    ):
        return None
    if built and not builder.can_build():
        return None
    root = work / "env"
    folder = root / f"lib/python{lock.target.python_minor}/site-packages"
    folder.mkdir(parents=True)
    if built:
        from launcher.build.conda.interpreter import interpreter

        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(interpreter(spec, lock.conda_for_building, cache))
    with step(f"Installing {shortened(sorted(names))}"):
        pip.install(spec, added, root, cache, foreign=True)
    (folder / ".lock").unlink(missing_ok=True)
    for script in folder.glob("bin/*"):
        _use_python_on_path(script)
    scanner = Scanner()
    tree = {name: scanner.entry(f"{folder}/{name}") for name, _ in walk(folder)}
    data = (name for name in tree if name.startswith(("share/", "etc/", "lib/")))
    if any(os.path.isfile(folder / name) and not _DATA_THAT_CAN_MOVE.match(name) for name in data):
        return None
    return FileTree(tree, str(folder))


def _use_python_on_path(script: Path) -> None:
    text = script.read_bytes() if script.is_file() else b""
    if shebang := _SHEBANG.match(text):
        script.unlink()  # it may be a hard link into uv's cache
        script.write_bytes(b"#!/usr/bin/env python\n" + text[shebang.end() :])
        script.chmod(0o755)
