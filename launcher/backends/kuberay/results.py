"""Results of a cluster on Kubernetes whose pods have gone."""

from __future__ import annotations

import io
import os
import tarfile
from pathlib import Path

from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import ClusterError


def kept_results(record: ConfigMapStore, wanted: list[str]) -> dict[str, bytes]:
    name = record.plan.name
    if record.kube.lasting:
        claim = next(m for m in record.plan.mounts if record.kube.lasting.startswith(m.target))
        raise ClusterError(
            f"{name} has ended, and its results are on {claim.source}",
            hint=f"launcher up --mount {claim.source}:{claim.target}, and then "
            f"launcher pull --path {record.attempt.output}",
        )
    files = {}
    if packed := record.store.results():
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            for member in tar:
                path, contents = Path(member.name), member.isfile() and tar.extractfile(member)
                if contents and not path.is_absolute() and ".." not in path.parts:
                    files[member.name] = contents.read()
    chosen: dict[str, bytes] = {}
    for part in map(os.path.normpath, wanted):
        if not (under := {n: d for n, d in files.items() if Path(n).is_relative_to(part)}):
            raise ClusterError(f"{name} has ended, and no file at {part!r} was kept")
        chosen |= under
    return chosen or files
