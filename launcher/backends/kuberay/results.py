"""The results of a cluster on Kubernetes whose pods have gone."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path

from launcher.backends.kuberay.placement import placement_of
from launcher.config.plan import Plan
from launcher.errors import ClusterError


def refuse_results_on_pvc(plan: Plan, output: Path) -> None:
    """Raises ClusterError if the results are on a PVC, which only a pod can read."""
    folder = placement_of(plan).persistent_dir
    if not folder:
        return
    pvc = next(mount for mount in plan.mounts if folder.startswith(mount.target))
    raise ClusterError(
        f"{plan.name} has ended, and its results are on {pvc.source}",
        hint=f"launcher up --mount {pvc.source}:{pvc.target}, and then "
        f"launcher pull --path {output}",
    )


def unpack_results(name: str, archive: bytes, wanted: Sequence[str]) -> dict[str, bytes]:
    """The files in the head's archive that lie under the `wanted` paths, or else all of them."""
    files = {}
    if archive:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            for member in tar:
                path = Path(member.name)
                contents = tar.extractfile(member) if member.isfile() else None
                if contents and not path.is_absolute() and ".." not in path.parts:
                    files[member.name] = contents.read()
    chosen: dict[str, bytes] = {}
    for part in map(os.path.normpath, wanted):
        under = {file: data for file, data in files.items() if Path(file).is_relative_to(part)}
        if not under:
            raise ClusterError(f"{name} has ended, and no file at {part!r} was kept")
        chosen |= under
    return chosen or files
