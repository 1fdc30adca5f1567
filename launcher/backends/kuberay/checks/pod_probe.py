"""The driver that `doctor --deep` runs on Kubernetes. It prints a report for each pod, head first.

It is sent as text and runs in the user's image, so it may use only Ray and Python 3.8. Its
arguments are the text of probe-notes.sh, and the packages that reveal CUDA's version.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_TIMEOUT_SECONDS = 60
_OBJECT_BYTES = 1 << 20  # too large for Ray to inline, so it crosses the object stores


def _cuda_version(packages: list[str]) -> str:
    for name in packages:
        for file in Path(sys.prefix, "conda-meta").glob(f"{name}-[0-9]*.json"):
            return file.name.rsplit("-", 2)[1]
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


def _probe_pod(script: str, packages: list[str], has_gpus: bool) -> str:
    script += "\nprobe_limits"
    if has_gpus:
        script += "\nprobe_gpus"
    argv = ["bash", "-c", script]
    env = {**os.environ, "LC_ALL": "C"}
    notes = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace").stdout
    for kind, folder in (("ramdisk", "/dev/shm"), ("disk", "/tmp")):
        notes += f"{kind}\t{folder}\t{shutil.disk_usage(folder).free // 1024}\t0\t0\n"
    if find_spec("torch") or (has_gpus and find_spec("cupy")):
        notes += "collectives\n"
    return f"{notes}cuda\t{_cuda_version(packages)}\nend\n"


def _run_on(node: dict[str, Any], function: Any, *arguments: object) -> Any:
    here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(function).options(scheduling_strategy=here, num_cpus=0).remote(*arguments)


def main() -> None:
    ray.init(log_to_driver=False)
    head = os.environ["LAUNCHER_NODE_NAME"]
    nodes = [node for node in ray.nodes() if node["Alive"]]
    nodes.sort(key=lambda node: (node["NodeName"] != head, node["NodeName"]))
    peers = nodes[1:] + nodes[:1]
    script, *packages = sys.argv[1:]
    probes = [
        _run_on(node, _probe_pod, script, packages, "GPU" in node["Resources"]) for node in nodes
    ]
    objects = [_run_on(peer, lambda: bytes(_OBJECT_BYTES)) for peer in peers]
    fetches = [
        _run_on(node, lambda data: len(data), objects[rank]) for rank, node in enumerate(nodes)
    ]
    done = ray.wait(probes + fetches, num_returns=2 * len(nodes), timeout=_TIMEOUT_SECONDS)[0]

    reports = []
    for rank, node in enumerate(nodes):
        report = f"node\t{node['NodeName']}\n"
        if len(nodes) > 1:
            report += f"peer\t{peers[rank]['NodeName']}\n"
        with suppress(ray.exceptions.RayError):
            report += ray.get(probes[rank]) if probes[rank] in done else ""
            report += f"fetched\t{ray.get(fetches[rank])}\n" if fetches[rank] in done else ""
        reports.append(report)
    print(json.dumps(reports))


if __name__ == "__main__":
    main()
