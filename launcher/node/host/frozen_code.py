"""Gives a node its copy of the code as it was at `up`; see hooks/frozen_code.py."""

from __future__ import annotations

import marshal
import os
from pathlib import Path
from typing import Sequence

from ..protocol.constants import CONFIGURATION_SUFFIXES, FROZEN_CODE_VARIABLE
from ..protocol.errors import NodeError
from ..protocol.folders import ClusterFolder
from .python_hooks import PythonHooks

_SERVED_SUFFIXES = (".py", *CONFIGURATION_SUFFIXES)


class FrozenCode:
    """`after` is the folder of the cluster that this one follows, whose writes count as its own."""

    def __init__(self, cluster: ClusterFolder, after: str, copies: Path) -> None:
        self._file = cluster.frozen_code
        self._top = str(copies)
        clusters = [cluster, ClusterFolder(Path(after))] if after else [cluster]
        self._marks = [str(each.rewritten) for each in clusters]

    def install(self, hooks: PythonHooks, env: dict[str, str]) -> None:
        for path, data in self._contents().items():
            copy = Path(self._top + path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        env[FROZEN_CODE_VARIABLE] = self._top
        hooks.add(env, "frozen_code", FROZEN_CODE_VARIABLE, self._marks, _SERVED_SUFFIXES)

    def require_unchanged_for_shells(self, command: Sequence[str]) -> None:
        """Raises NodeError if a file has changed that a shell would read, as it gets no copy."""
        from ..hooks.frozen_code import FrozenFiles, has_changed

        contents = self._contents()
        words = os.fsencode(" ".join(command))
        scripts = _scripts_in_use(words, contents)
        is_shell = os.path.basename(command[0]) in ("sh", "bash")
        shell_text = b"\n".join([words if is_shell else b"", *map(contents.__getitem__, scripts)])
        settings = [p for p in contents if p.endswith(CONFIGURATION_SUFFIXES)]
        files = FrozenFiles(self._top, self._marks, _SERVED_SUFFIXES)
        changed = [
            path
            for path in (*scripts, *(each for each in settings if _named(each, shell_text)))
            if has_changed(path, self._top + path) and not files.is_rewritten(path)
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
    texts = [command, *(contents[path] for path in contents if path.endswith(_SERVED_SUFFIXES))]
    unused = [path for path in contents if not path.endswith(_SERVED_SUFFIXES)]
    used: list[str] = []
    while texts:
        text = b"\n".join(texts)
        found = [path for path in unused if path not in used and _named(path, text)]
        used += found
        texts = [contents[path] for path in found]
    return used


def _named(path: str, text: bytes) -> bool:
    return os.fsencode(os.path.basename(path)) in text
