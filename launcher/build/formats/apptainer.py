"""Runs a program inside a SIF through spython, where this machine has Apptainer."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path

from launcher.errors import ArtifactError, BuildError, last_lines
from launcher.util.progress import log, step

CHECK_OWN = """
set -e
ray --version
python -c 'import ssl, ray.dashboard.optional_deps'
ldd /opt/env/lib/python*/site-packages/ray/core/src/ray/{raylet/raylet,gcs/gcs_server} >/tmp/needs
! grep 'not found' /tmp/needs
"""
CHECK_FOREIGN = """
"$(command -v python || command -v python3 || echo python)" -Ic 'import ray.dashboard.optional_deps'
"""
# Apptainer's errors that mean that this machine cannot start any container.
_HOST_PROBLEM = r"(FATAL|ERROR).*(namespace|capabilit|not permitted|user account|fuse)"


def find_apptainer() -> str | None:
    return shutil.which("apptainer") or shutil.which("singularity")


def check_sif(path: Path, script: str) -> None:
    """Raises BuildError if Ray does not load in a SIF. Without Apptainer, it only logs that."""
    try:
        if run_inside(path, ["sh", "-c", script]) is None:
            log_unchecked()
    except ArtifactError as error:
        raise BuildError("the SIF failed its check", detail=error.detail) from None


def log_unchecked() -> None:
    log.info("The SIF was not run: this machine has no Apptainer that can start it")


def run_inside(path: Path, command: list[str]) -> str | None:
    """Returns a command's output, or None if this machine cannot start containers.

    Raises ArtifactError if the command fails for any other reason.
    """
    if not find_apptainer():
        return None
    options = ["--cleanenv", "--contain", "--pwd", "/"]
    if os.geteuid() == 0:
        # Root in a container lacks capabilities that Apptainer would otherwise require.
        options.append("--userns")
    with step("Checking the SIF with Apptainer"):
        code, output = _execute(path, command, options)
        if code and shutil.which("apptainer") and not os.access("/dev/fuse", os.R_OK | os.W_OK):
            code, output = _execute(path, command, [*options, "--unsquash"])
    if code and not re.search(_HOST_PROBLEM, output):
        raise ArtifactError(f"{path} does not run", detail=last_lines(output))
    return None if code else output


def _execute(path: Path, command: list[str], options: list[str]) -> tuple[int, str]:
    from spython.main import Client

    with tempfile.TemporaryDirectory(prefix="launcher-sif-", dir=_temp_parent(path)) as work:
        # spython knows the program only by its old name, and looks for it on this process's PATH.
        Path(work, "singularity").symlink_to(find_apptainer() or "")
        original_path = os.environ.get("PATH", os.defpath)
        os.environ["PATH"] = f"{work}{os.pathsep}{original_path}"
        folder_variables = ("APPTAINER_TMPDIR", "APPTAINER_CONFIGDIR", "SINGULARITY_TMPDIR")
        try:
            result = Client.execute(
                str(path.absolute()),
                command,
                options=options,
                return_result=True,
                quiet=True,
                environ={**os.environ, **dict.fromkeys(folder_variables, work)},
            )
        finally:
            os.environ["PATH"] = original_path
    return result["return_code"], "".join(result["message"])


def _temp_parent(path: Path) -> Path | None:
    """Returns the SIF's folder if temporary files can go there, or None for the default.

    Without FUSE the image is unpacked, and its own folder is more likely to have room than /tmp.
    """
    path = path.absolute()
    is_usable = re.fullmatch(r"[\w./-]+", str(path)) and os.access(path.parent, os.W_OK)
    return path.parent if is_usable else None
