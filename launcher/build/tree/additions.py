"""Installs the packages that a lock adds to a base image's own Python."""

from __future__ import annotations

from pathlib import Path

from launcher.build.conda.interpreter import interpreter
from launcher.build.lock.lockfile import Lock
from launcher.build.pip import install as pip
from launcher.build.spec.environment import Spec
from launcher.build.tree.install import Tree, compiled_tree, fix_entry_points
from launcher.errors import BuildError
from launcher.util.progress import step
from launcher.util.subprocess import run_program
from launcher.util.units import counted


def install_additions(spec: Spec, lock: Lock, root: Path, cache: Path) -> Tree:
    """Installs and compiles them in `root`, with no Python of its own.

    The base's Python may not run on this machine, so conda's of the same version does the work.
    """
    assert lock.base
    python = interpreter(spec, lock.base.build_with, cache)
    # Bytecode comes out the same only if the compiler's own modules are always loaded from theirs.
    warm_up = [str(python), "-sS", "-c", "import json, py_compile"]
    run_program(warm_up, error=BuildError, failure="Python does not run", env={})
    (root / f"lib/python{lock.target.python_minor}/site-packages").mkdir(parents=True)
    (root / "bin").mkdir()
    (root / "bin/python").symlink_to(python)
    (root / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    with step(f"Installing {counted(len(lock.pip), 'pip package')}"):
        pip.install(spec, lock, root, cache)
        fix_entry_points(root)
    tree = compiled_tree(root, {}, lock, cache)
    (root / "bin/python").unlink()
    (root / "pyvenv.cfg").unlink()
    return tree
