"""Has every Python of this node run a module of `hooks` as it starts.

An environment that launcher has built reads the .pth files in the folder that PROJECTS_VARIABLE
names. Any other environment is made to do the same.
"""

from __future__ import annotations

import pkgutil
import sysconfig
from pathlib import Path

from ..protocol.constants import PROJECTS_LOADER, PROJECTS_LOADER_FILE, PROJECTS_VARIABLE

_SITECUSTOMIZE = f"""{PROJECTS_LOADER}
import sys

# The environment may have a module of this name too.
sys.path.remove(os.path.dirname(__file__))
del sys.modules[__name__]
import sitecustomize
"""


class PythonHooks:
    def __init__(self, folder: Path, is_environment_private: bool) -> None:
        """`is_environment_private` says that the staged environment is this node's own copy."""
        self.folder = folder
        self._is_environment_private = is_environment_private

    def add(self, env: dict[str, str], module: str, *arguments: object) -> None:
        """Makes the Pythons that have `env` call the module's `activate` with these literals."""
        code = pkgutil.get_data(__name__.rsplit(".", 2)[0], f"hooks/{module}.py")
        name = f"_launcher_{module}"
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{name}.py").write_bytes(code or b"")
        call = f"import {name}; {name}.activate(*{arguments!a})\n"
        order = "00-" if module == "job" else ""  # it sets the variables that the others read
        (self.folder / f"{order}launcher-{module}.pth").write_text(call)
        env[PROJECTS_VARIABLE] = str(self.folder)
        if not self._add_loader_to_environment():
            self._add_loader_to_path(env)

    def _add_loader_to_environment(self) -> bool:
        """Returns whether the loader is there now. An image is often read-only."""
        loader = Path(sysconfig.get_path("purelib"), PROJECTS_LOADER_FILE)
        try:
            if self._is_environment_private and not loader.exists():
                loader.write_text(PROJECTS_LOADER)
        except OSError:
            return False
        return loader.exists()

    def _add_loader_to_path(self, env: dict[str, str]) -> None:
        folder = self.folder / "path"
        if not folder.exists():
            folder.mkdir()
            (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
            env["PYTHONPATH"] = ":".join(filter(None, [str(folder), env.get("PYTHONPATH")]))
