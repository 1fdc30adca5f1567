"""Gives a node its copy of a command's code; see hooks/frozen_code.py."""

from __future__ import annotations

import marshal
import os
from pathlib import Path
from typing import Mapping, Sequence

from ..protocol.constants import CONFIGURATION_SUFFIXES, FROZEN_CODE_VARIABLE, SERVED_SUFFIXES
from ..protocol.errors import NodeError
from ..protocol.files import publish_bytes
from ..protocol.folders import ClusterFolder
from .python_hooks import PythonHooks


def write_index(
    index: Path, copies: Mapping[str, str], clusters: Sequence[ClusterFolder], salt: str = ""
) -> None:
    """Saves where the copy of each real path is.

    What one of `clusters` has written under the same `salt` is not read from its copy.
    """
    by_folder: dict[str, dict[str, str]] = {}
    for path, copy in copies.items():
        folder, _, name = path.rpartition("/")
        by_folder.setdefault(folder or "/", {})[name] = copy
    for parent in {str(parent) for folder in by_folder for parent in Path(folder).parents}:
        by_folder.setdefault(parent, {})
    index.parent.mkdir(exist_ok=True)
    marks = [str(each.rewritten) for each in clusters]
    publish_bytes(index, marshal.dumps((by_folder, marks, salt)))


def add_hook(hooks: PythonHooks, env: dict[str, str]) -> None:
    hooks.add(env, "frozen_code", FROZEN_CODE_VARIABLE, SERVED_SUFFIXES)


class FrozenCode:
    """`after` is the folder of the cluster that this one follows, whose writes count as its own."""

    def __init__(self, cluster: ClusterFolder, after: str, copies: Path) -> None:
        self._file = cluster.frozen_code
        self._index = copies / "index"
        self._clusters = [cluster, ClusterFolder(Path(after))] if after else [cluster]
        self._copies: dict[str, str] = {}

    def install(self, hooks: PythonHooks, env: dict[str, str]) -> None:
        self._index.parent.mkdir(exist_ok=True)
        for number, (path, data) in enumerate(self._contents().items()):
            copy = self._index.with_name(str(number))
            copy.write_bytes(data)
            self._copies[path] = str(copy)
        write_index(self._index, self._copies, self._clusters)
        env[FROZEN_CODE_VARIABLE] = str(self._index)
        add_hook(hooks, env)

    def require_unchanged_for_shells(self, command: Sequence[str]) -> None:
        """Raises NodeError if a file has changed that a shell would read, as it gets no copy."""
        from ..hooks.frozen_code import FrozenFiles, has_changed

        contents = self._contents()
        words = os.fsencode(" ".join(command))
        scripts = _scripts_in_use(words, contents)
        is_shell = os.path.basename(command[0]) in ("sh", "bash")
        shell_text = b"\n".join([words if is_shell else b"", *map(contents.__getitem__, scripts)])
        settings = [p for p in contents if p.endswith(CONFIGURATION_SUFFIXES)]
        files = FrozenFiles(str(self._index), SERVED_SUFFIXES)
        changed = [
            path
            for path in (*scripts, *(each for each in settings if _named(each, shell_text)))
            if has_changed(path, self._copies[path]) and not files.is_rewritten(path)
        ]
        if changed:
            raise NodeError(
                f"the command did not run, as {changed[0]} has changed since `up`\n"
                "try: `launcher up` again, with --snapshot to run in a copy of the folder, "
                "or with --no-snapshot to take such changes"
            )

    def _contents(self) -> dict[str, bytes]:
        by_path: dict[bytes, bytes] = marshal.loads(self._file.read_bytes())
        return {os.fsdecode(path): data for path, data in by_path.items()}


def _scripts_in_use(command: bytes, contents: dict[str, bytes]) -> list[str]:
    """Returns the shell scripts that the command or its code names, and those that they name."""
    texts = [command, *(contents[path] for path in contents if path.endswith(SERVED_SUFFIXES))]
    unused = [path for path in contents if not path.endswith(SERVED_SUFFIXES)]
    used: list[str] = []
    while texts:
        text = b"\n".join(texts)
        found = [path for path in unused if path not in used and _named(path, text)]
        used += found
        texts = [contents[path] for path in found]
    return used


def _named(path: str, text: bytes) -> bool:
    return os.fsencode(os.path.basename(path)) in text
