"""The one way in which launcher runs another program and waits for it."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from launcher.errors import LauncherError, last_lines


def run_program(
    argv: Sequence[str | Path],
    *,
    error: type[LauncherError],
    failure: str,
    hint: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout: float | None = None,
    tidy: Callable[[str], str] = str,
) -> subprocess.CompletedProcess[str]:
    """Runs `argv`, or raises `error(failure)` with the end of what the program said."""
    program = Path(argv[0]).name
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except OSError as cause:
        raise error(failure, detail=f"cannot run {program}: {cause.strerror}", hint=hint) from None
    except subprocess.TimeoutExpired:
        raise error(failure, detail=f"{program} timed out after {timeout:g} s", hint=hint) from None
    if done.returncode:
        said = last_lines(tidy(done.stdout + done.stderr), 20)
        said = said or f"{program} exited {done.returncode}"
        raise error(failure, detail=without_credentials(said), hint=hint)
    return done


def without_credentials(text: str) -> str:
    """Drops `user:password@` and conda's `/t/TOKEN` from the URLs in `text`."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^/\s]*)(?:/t/[^/\s]+)?", r"\1\2", text)


def plain_url(url: str) -> str:
    """One spelling of a URL, for comparing."""
    url = without_credentials(url.partition("?")[0]).removeprefix("file://").lower()
    return re.sub(r":(80|443)(?=/|$)", "", url).rstrip("/")
