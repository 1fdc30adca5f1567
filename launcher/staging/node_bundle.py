"""What travels with a job: the node scripts, their settings, and the agent.

It is a copy, so that upgrading launcher never changes a job that is waiting or running.
"""

from __future__ import annotations

import io
import os
import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path

from launcher.build.artifact import Artifact
from launcher.config.plan import Plan
from launcher.node.constants import RAY_NEEDS, SMALLEST_STORE
from launcher.sites import Site
from launcher.state.folder_store import FolderStore
from launcher.util import paths

Value = str | int | Path | Sequence[str]


def for_cluster(
    record: FolderStore, plan: Plan, site: Site, artifact: Artifact
) -> dict[str, bytes]:
    asked = plan.resources
    return runtime_files(
        site,
        artifact,
        gpus=asked.gpus,
        gpu_flag="--rocm" if asked.gpu_vendor == "amd" else "--nv",
        shared=(str(record.folder), plan.workdir, plan.variables["LAUNCHER_DATA_DIR"]),
        mounts=[word for m in plan.mounts for word in (m.source, m.target, "ro" * m.read_only)],
        memory_kb=asked.memory // 1024,
        ray_needs_kb=RAY_NEEDS // 1024,
        store_needs_kb=2 * SMALLEST_STORE // 1024,
        sbcast_nodes=site.slurm.sbcast_nodes or 0,
        scheduler=plan.backend if plan.queued else "",
        shared_folder="" if plan.backend == "local" else record.folder,
    )


def runtime_files(site: Site, artifact: Artifact, **settings: Value) -> dict[str, bytes]:
    manifest = artifact.manifest
    text = shell_settings(
        artifact=artifact.path,
        sha256=manifest.sha256,
        compression=manifest.compression,
        format=manifest.format,
        glibc=manifest.glibc,
        needs_kb=(manifest.size if manifest.format == "sif" else manifest.unpacked_size) // 1024,
        binds=site.binds,
        ramdisk=site.ramdisk,
        disk=site.disk,
        **settings,
    )
    scripts = sorted(paths.shipped("scripts").glob("*.sh"))
    files = {script.name: script.read_bytes() for script in scripts}
    files |= {"agent.pyz": agent(), "node.env": os.fsencode(text)}
    return {f"runtime/{name}": data for name, data in files.items()}


def agent() -> bytes:
    modules = {"__main__.py": b"from launcher_node.main import main\n\nmain()\n"}
    for module in sorted((paths.PACKAGE / "node").glob("*.py")):
        modules[f"launcher_node/{module.name}"] = module.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, code in modules.items():
            bundle.writestr(zipfile.ZipInfo(name), code, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def shell_settings(**values: Value) -> str:
    lines = []
    for name, value in values.items():
        plain = isinstance(value, str | int | Path)
        text = shlex.quote(str(value)) if plain else f"({shlex.join(value)})"  # type: ignore[arg-type]
        lines.append(f"{name}={text}\n")
    return "".join(lines)
