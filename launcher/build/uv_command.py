"""Runs launcher's own uv."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import uv

from launcher.errors import BuildError
from launcher.util.subprocess import run_program

# These choose a project, a Python or packages, which must not depend on the caller's shell.
_IGNORED_VARIABLES = re.compile(
    r"VIRTUAL_ENV|UV_(FROZEN|LOCKED|(NO_)?DEV|NO_(DEFAULT_)?GROUPS?|(NO_)?PROJECT|WORKING_DIR\w*"
    r"|(NO_)?MANAGED_PYTHON|(SYSTEM_)?PYTHON|PYTHON_PREFERENCE|NO_SOURCES\w*|NO_EDITABLE"
    r"|NO_BUILD_ISOLATION|REQUIRE_HASHES)"
)
_MENTIONS_UV_USAGE = re.compile(r"`--[a-z]|`uv |tool\.uv")
# uv is stricter than launcher about how a file is saved.
_HINTS_BY_ERROR = {
    "did not contain valid UTF-8": "save it as UTF-8",
    "carriage return must be followed": "save it with Unix or Windows line ends",
    "does not contain a PEP 723": (
        "save it as UTF-8 without a byte order mark, with no space after `# /// script`"
    ),
    "TOML parse error": "correct it there",
}


def run(
    arguments: Sequence[str | Path],
    failure: str,
    folder: Path,
    variables: Mapping[str, str],
    wants_log: bool = False,
) -> str:
    """Runs uv in `folder`, and returns its standard output, or with `wants_log` its errors."""
    env = {
        name: value for name, value in variables.items() if not _IGNORED_VARIABLES.fullmatch(name)
    }
    argv = [uv.find_uv_bin(), *arguments, "--no-python-downloads", "--color", "never"]
    # uv leaves lock files in the temporary folder, which on a login node is everyone's.
    # It would also compare a project's lock with the user's own .venv.
    with tempfile.TemporaryDirectory(prefix="launcher-uv-") as temp:
        done = run_program(
            argv,
            error=BuildError,
            failure=failure,
            env=env | {"UV_NO_WRAP": "1", "TMPDIR": temp, "UV_PROJECT_ENVIRONMENT": f"{temp}/none"},
            cwd=folder,
            tidy=_without_uvs_advice,
        )
    return done.stderr if wants_log else done.stdout


def hint_for_unreadable(output: str) -> str:
    """Returns a hint if uv's output says that it cannot parse a file, and otherwise ""."""
    return next((hint for phrase, hint in _HINTS_BY_ERROR.items() if phrase in output), "")


def _without_uvs_advice(output: str) -> str:
    """Removes uv's hints about its own options and commands, which our users cannot follow."""
    first, *hints = re.split(r"(?m)^(?=\s*hint: )", output)
    return first + "".join(hint for hint in hints if not _MENTIONS_UV_USAGE.search(hint))
