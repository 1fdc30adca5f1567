"""Writes what travels with a job: the node scripts, their settings, and the agent."""

from __future__ import annotations

import shlex
import zipfile
from collections.abc import Sequence
from pathlib import Path

from launcher import paths
from launcher.build.artifact import Artifact
from launcher.node.setting import RAY_NEEDS, SMALLEST_STORE
from launcher.plan import Plan
from launcher.record import Record
from launcher.sites import Site


def write_runtime(record: Record, plan: Plan, site: Site, artifact: Artifact) -> None:
    """A copy, so that upgrading launcher never changes a job that is waiting or running."""
    record.runtime.mkdir()
    for script in paths.shipped("scripts").glob("*.sh"):
        (record.runtime / script.name).write_bytes(script.read_bytes())
    with zipfile.ZipFile(record.runtime / "agent.pyz", "w") as bundle:
        bundle.writestr("__main__.py", "from launcher_node.main import main\n\nmain()\n")
        for module in (paths.PACKAGE / "node").glob("*.py"):
            bundle.writestr(f"launcher_node/{module.name}", module.read_bytes())
    unpacker = record.runtime / "unpacker.tar"
    if tar := artifact.unpacker():
        unpacker.write_bytes(tar)
    is_image = artifact.manifest.format == "sif"
    settings = shell_settings(
        artifact=artifact.path,
        sha256=artifact.manifest.sha256,
        compression=artifact.manifest.compression,
        unpacker=unpacker,
        format=artifact.manifest.format,
        needs_kb=(artifact.manifest.size if is_image else artifact.manifest.unpacked_size) // 1024,
        gpus=plan.resources.gpus,
        binds=site.binds,
        shared=(str(record.folder), plan.workdir),
        mounts=[word for m in plan.mounts for word in (m.source, m.target, "ro" * m.read_only)],
        memory_kb=plan.resources.memory // 1024,
        ray_needs_kb=RAY_NEEDS // 1024,
        store_needs_kb=2 * SMALLEST_STORE // 1024,
        ramdisk=site.ramdisk,
        disk=site.disk,
        shared_folder="" if plan.backend == "local" else record.folder,
    )
    (record.runtime / "node.env").write_text(settings, "utf-8", "surrogateescape")


def shell_settings(**values: str | int | Path | Sequence[str]) -> str:
    lines = []
    for name, value in values.items():
        plain = isinstance(value, str | int | Path)
        text = shlex.quote(str(value)) if plain else f"({shlex.join(value)})"  # type: ignore[arg-type]
        lines.append(f"{name}={text}\n")
    return "".join(lines)
