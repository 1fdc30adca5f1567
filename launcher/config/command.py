"""Refuses a command that is sure to fail, before it waits in a queue."""

from __future__ import annotations

import difflib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import ConfigError
from launcher.util.progress import log

_INTERPRETER = re.compile(r"python[0-9.]*|bash|sh")
# Options that take no value, and leave the next word a script.
_PLAIN_OPTION = re.compile(r"-[bBdeEIOPquvx]+")


def check_command(command: Sequence[str], setenv: Mapping[str, str]) -> None:
    if isinstance(command, str):
        raise ConfigError("the command must be a list of words, not one string")
    if any("\0" in word for word in (*command, *setenv.values())):
        raise ConfigError("a command or a variable cannot hold a NUL character")
    for variable in setenv:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ConfigError(f"{variable!r} cannot name a variable")


def script_of(command: Sequence[str]) -> str:
    """The file that the command runs, as in `python -u FILE` or `./FILE`. Empty if unsure."""
    if not command:
        return ""
    if not _INTERPRETER.fullmatch(os.path.basename(command[0])):
        return command[0] if "/" in command[0] else ""
    script = next((word for word in command[1:] if not _PLAIN_OPTION.fullmatch(word)), "")
    return "" if script.startswith(("-", "+")) else script


def require_script(command: Sequence[str], folder: Path, dry_run: bool) -> None:
    """Looks only inside the working folder, since other paths may exist on the nodes alone."""
    script = script_of(command)
    path = Path(os.path.normpath(folder / script))
    if not path.is_relative_to(folder) or _may_exist(path, folder):
        return
    if command[0].endswith("sh") and "/" not in script and shutil.which(script, os.R_OK):
        return  # a shell also looks for its script on the PATH
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    similar = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    message = f"there is no {script} in {folder}"
    if similar:
        meant = os.path.join(os.path.dirname(script), similar[0])
        raise ConfigError(f"{message}; did you mean {meant}?")
    if dry_run:  # the script may not be written yet
        log.warning(message)
        return
    raise ConfigError(message, hint="its path from there, or --workdir with the folder that has it")


def _may_exist(path: Path, folder: Path) -> bool:
    """A link may lead to storage that only the nodes have."""
    inside = [each for each in (path, *path.parents) if folder in each.parents]
    return os.path.exists(path) or any(map(os.path.islink, inside))
