"""The files that travel with a job: the node scripts, their settings, and the agent.

They are copies, so that upgrading launcher never changes a job that is waiting or running.
"""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path

from launcher.build.artifact import Artifact
from launcher.config.capabilities import ShellValue
from launcher.config.request import Request
from launcher.staging.batches import batch_settings
from launcher.staging.shell_code import shell_settings
from launcher.util import paths


def runtime_files(request: Request, artifact: Artifact, **settings: ShellValue) -> dict[str, bytes]:
    """Returns the files of a `runtime` folder. Each of `settings` is a variable in node.env."""
    site = request.site
    manifest = artifact.manifest
    staged_size = manifest.size if manifest.format == "sif" else manifest.unpacked_size
    text = shell_settings(
        artifact=artifact.path,
        piece_store=artifact.store or "",
        sha256=manifest.sha256,
        compression=manifest.compression,
        format=manifest.format,
        glibc=manifest.glibc,
        needs_kb=staged_size // 1024,
        binds=site.binds,
        libraries=site.fabric.libraries,
        ramdisk=site.ramdisk,
        disk=site.disk,
        **batch_settings(manifest),
        **settings,
    )
    files = {**scripts(request), "agent.pyz": agent(), "node.env": os.fsencode(text)}
    return {f"runtime/{name}": data for name, data in files.items()}


def scripts(request: Request) -> dict[str, bytes]:
    """Returns the shell scripts by path. The backend's hooks become scheduler.sh, for hooks.sh."""
    files = _files_under(paths.shipped("scripts"), "*.sh")
    caps = request.caps
    if caps.hooks:
        settings = os.fsencode(shell_settings(**caps.hook_settings(request.site)))
        files["schedulers/scheduler.sh"] = settings + caps.hooks.read_bytes()
    return files


def agent() -> bytes:
    """Returns the package `launcher.node` as a zip file that Python can run."""
    modules = {"__main__.py": b"from launcher_node.main import main\n\nmain()\n"}
    for name, code in _files_under(paths.PACKAGE / "node", "*.py").items():
        modules[f"launcher_node/{name}"] = code
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, code in modules.items():
            bundle.writestr(zipfile.ZipInfo(name), code, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _files_under(folder: Path, pattern: str) -> dict[str, bytes]:
    found = sorted(folder.rglob(pattern))
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}
