"""The command of --deep's cluster on Kubernetes. Prints what each pod has, the head's first.

It is sent as text and runs in the user's image, so it needs only Ray and Python 3.8.
Its arguments are scripts/probe-notes.sh, and the packages that tell CUDA's version.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SECONDS = 60
_PARCEL = 1 << 20  # large enough to go from one object store to the other


def _cuda(packages: list[str]) -> str:
    for name in packages:
        for file in Path(sys.prefix, "conda-meta").glob(f"{name}-[0-9]*.json"):
            return file.name.rsplit("-", 2)[1]
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


def _survey(script: str, packages: list[str], has_gpus: bool) -> str:
    script += "\nprobe_limits" + "\nprobe_gpus" * has_gpus
    argv, env = ["bash", "-c", script], {**os.environ, "LC_ALL": "C"}
    notes = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace").stdout
    for kind, folder in (("ramdisk", "/dev/shm"), ("disk", "/tmp")):
        notes += f"{kind}\t{folder}\t{shutil.disk_usage(folder).free // 1024}\t0\t0\n"
    return f"{notes}cuda\t{_cuda(packages)}\nend\n"


def _on(node: dict[str, Any], function: Any, *arguments: object) -> Any:
    here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(function).options(scheduling_strategy=here, num_cpus=0).remote(*arguments)


def main() -> None:
    ray.init(log_to_driver=False)
    head = os.environ["LAUNCHER_NODE_NAME"]
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: (node["NodeName"] != head, node["NodeName"]))
    peers = nodes[1:] + nodes[:1]
    surveys = [_on(n, _survey, sys.argv[1], sys.argv[2:], "GPU" in n["Resources"]) for n in nodes]
    parcels = [_on(peer, lambda: bytes(_PARCEL)) for peer in peers]
    fetches = [_on(n, lambda got: len(got), parcels[rank]) for rank, n in enumerate(nodes)]
    done = ray.wait(surveys + fetches, num_returns=2 * len(nodes), timeout=_SECONDS)[0]

    reports = []
    for rank, node in enumerate(nodes):
        report = f"node\t{node['NodeName']}\n"
        if len(nodes) > 1:
            report += f"peer\t{peers[rank]['NodeName']}\n"
        with suppress(ray.exceptions.RayError):
            report += ray.get(surveys[rank]) if surveys[rank] in done else ""
            report += f"fetched\t{ray.get(fetches[rank])}\n" if fetches[rank] in done else ""
        reports.append(report)
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
