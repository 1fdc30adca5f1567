"""Checks the user's command, so that one that is sure to fail never waits in a queue."""

from __future__ import annotations

import difflib
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.errors import ConfigError
from launcher.util.progress import log

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_INTERPRETER = re.compile(r"python[0-9.]*|bash|sh")
# Interpreter options that take no value, so the next word can be the script.
_SWITCH = re.compile(r"-[bBdeEIOPquvx]+")


def check_command(command: Sequence[str], setenv: Mapping[str, str]) -> None:
    """Raises ConfigError if the command or its environment variables cannot be passed on."""
    if isinstance(command, str):
        raise ConfigError("the command must be a list of words, not one string")
    if any("\0" in word for word in (*command, *setenv.values())):
        raise ConfigError("a command or a variable cannot hold a NUL character")
    for variable in setenv:
        if not VARIABLE_NAME.fullmatch(variable):
            raise ConfigError(f"{variable!r} cannot name a variable")


def script_of(command: Sequence[str]) -> str:
    """Returns the FILE in a command like `python -u FILE` or `./FILE`, or else an empty string."""
    if not command:
        return ""
    if not _INTERPRETER.fullmatch(os.path.basename(command[0])):
        return command[0] if "/" in command[0] else ""
    script = next((word for word in command[1:] if not _SWITCH.fullmatch(word)), "")
    return "" if script.startswith(("-", "+")) else script


def possible_paths(command: Sequence[str]) -> list[str]:
    """Returns what may name a file: each word, its value after a `=`, and the words of `sh -c`."""
    words = list(command)
    for option, script in itertools.pairwise(command):
        if re.fullmatch("-[a-z]*c", option) and os.path.basename(command[0]) in ("sh", "bash"):
            lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            with suppress(ValueError):  # the shell itself will complain of an open quote
                pairs = itertools.pairwise(["", *lexer])
                words += [word for before, word in pairs if ">" not in before]
    return [*words, *(word.partition("=")[2] for word in words if "=" in word)]


def require_script(command: Sequence[str], folder: Path, dry_run: bool) -> None:
    """Raises ConfigError if the command's script is missing from the working folder.

    Paths outside the folder are not checked, since they may exist on the nodes alone. A dry run
    only warns, unless the name looks like a typo.
    """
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
    """Returns whether `path` exists, or passes a symlink that may resolve only on the nodes."""
    inside = [each for each in (path, *path.parents) if folder in each.parents]
    return os.path.exists(path) or any(map(os.path.islink, inside))
