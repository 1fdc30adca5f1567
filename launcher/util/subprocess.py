"""Runs a local program and turns its failure into an error that shows no credentials."""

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
    """Runs `argv` to its end, and returns its captured output.

    If the program cannot start, times out or fails, this raises `error` with the message `failure`,
    and with the end of the output, passed through `tidy`, as the detail.
    """
    program = Path(argv[0]).name
    try:
        result = subprocess.run(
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
    if result.returncode:
        output = last_lines(tidy(result.stdout + result.stderr), 20)
        output = output or f"{program} exited {result.returncode}"
        raise error(failure, detail=without_credentials(output), hint=hint)
    return result


def without_credentials(text: str) -> str:
    """Drops `user:password@` and conda's `/t/TOKEN` from the URLs in `text`."""
    return re.sub(r"(://)(?:[^/\s]*@)?([^/\s]*)(?:/t/[^/\s]+)?", r"\1\2", text)


def plain_url(url: str) -> str:
    """Normalizes a URL for comparison, without credentials, query or default port."""
    url = without_credentials(url.partition("?")[0]).removeprefix("file://").lower()
    return re.sub(r":(80|443)(?=/|$)", "", url).rstrip("/")
