"""Precompiles a tree's Python files, to the same bytes on any number of cores."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.errors import BuildError
from launcher.util.subprocess import run_program

_SOURCE = re.compile(r"lib/python[^/]+/(site-packages/[^/]+)?.*\.py")
# Packages carry templates and Python 2 files that do not compile, as pip also finds.
_COMPILE = """
import json, py_compile, sys
mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
for name in json.load(sys.stdin):
    try:
        py_compile.compile(name, None, sys.argv[1] + "/" + name, True, invalidation_mode=mode)
    except (py_compile.PyCompileError, FileNotFoundError):
        pass
"""


def compile_tree(root: Path, names: list[str], prefix: str, skip: set[str]) -> None:
    """Compiles the Python files among `names`, except those in `skip`, as if at `prefix`.

    A .pyc depends on what its process compiled before, so each package gets a new process.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if name.endswith(".pyc") and "/__pycache__/" in name:
            # Existing bytecode is validated by modification times, which an artifact does not keep.
            (root / name).unlink()
        elif (match := _SOURCE.fullmatch(name)) and name not in skip:
            groups[match[1] or ""].append(name)

    def compile_group(group: list[str]) -> None:
        run_program(
            [root / "bin/python", "-BsS", "-Wignore", "-c", _COMPILE, prefix],
            error=BuildError,
            failure="the environment's Python cannot compile its files",
            env={"PYTHONHASHSEED": "0", "LC_ALL": "C.UTF-8"},
            cwd=root,
            stdin=json.dumps(group),
        )

    # The standard library goes first and alone, because the other compilers load its bytecode.
    compile_group(groups.pop("", []))
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(compile_group, sorted(groups.values(), key=len, reverse=True)))
