"""Runs Poetry and its exporter, from an environment of their own in launcher's cache."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import msgspec
from filelock import FileLock

from launcher.build import uv_command
from launcher.build.pip.indexes import Indexes
from launcher.errors import BuildError, ConfigError
from launcher.util import paths
from launcher.util.progress import step
from launcher.util.subprocess import run_program

REQUIREMENTS = ("poetry==2.5.4", "poetry-plugin-export==1.10.1")
_COMMAND_LINE = "from poetry.console.application import main; sys.exit(main())"
_DESCRIBE = """
import json
from poetry.factory import Factory
try:
    poetry = Factory().create_poetry(disable_plugins=True)
except Exception as error:  # a fault in the project's files, which needs no traceback
    sys.exit(str(error))
package = poetry.package
print(json.dumps({
    "name": package.name if poetry.is_package_mode else "",
    "python": str(package.python_constraint),
    "extras": sorted(package.extras),
    "groups": sorted(package.dependency_group_names(include_optional=True)),
    "default_groups": sorted(package.dependency_group_names()),
    "no_binary": poetry.config.get("installer.no-binary") or [],
    "only_binary": poetry.config.get("installer.only-binary") or [],
}))
"""


class Description(msgspec.Struct):
    """What Poetry makes of a project's files."""

    name: str  # empty unless the project itself is installed
    python: str
    extras: list[str]
    groups: list[str]
    default_groups: list[str]
    no_binary: list[str]
    only_binary: list[str]


def describe(folder: Path) -> Description:
    return msgspec.json.decode(_run(folder, _DESCRIBE), type=Description)


def export(folder: Path, groups: list[str], extras: list[str]) -> str:
    """Returns the locked packages as the lines of a requirements file. It needs no network."""
    flags = [f"--only={','.join(groups)}", *(f"--extras={name}" for name in extras)]
    return _run(folder, _COMMAND_LINE, "export", "--no-interaction", "--without-urls", *flags)


def installed_at() -> Path:
    release = "-".join(each.partition("==")[2] for each in REQUIREMENTS)
    return paths.cache_dir() / "tools" / f"poetry-{release}-{sys.implementation.cache_tag}"


def install(folder: Path) -> None:
    """Installs the tool unless it is there. Its files do not depend on the folder's path."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if (folder / "whole").exists():
            return
        command = ["pip", "install", "--quiet", "--no-cache", "--no-config", *REQUIREMENTS]
        command += ["--target", str(folder), "--python", sys.executable, "--compile-bytecode"]
        failure = "cannot install Poetry, which reads poetry.lock for launcher"
        with step("Installing Poetry's exporter, once"):
            try:
                uv_command.run(command, failure, folder.parent, Indexes().environment())
            except BuildError as error:
                error.hint = "check the network; index-url in pip.conf names a mirror"
                raise
        (folder / "whole").touch()


def _run(folder: Path, code: str, *arguments: str) -> str:
    install(tool := installed_at())
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"PYTHONPATH": str(tool), "POETRY_VIRTUALENVS_CREATE": "false"}
    env |= {"POETRY_KEYRING_ENABLED": "false", "POETRY_CACHE_DIR": f"{tool}/cache"}
    # -S hides launcher's own packages, and with no "" on the path the project shadows no module.
    start = "import sys; sys.path.remove('')\n"
    return run_program(
        [sys.executable, "-S", "-c", start + code, *arguments],
        error=ConfigError,
        failure=f"Poetry cannot read the project in {folder}",
        hint="poetry lock",
        env=env,
        cwd=folder,
    ).stdout
