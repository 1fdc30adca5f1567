"""The driver of `doctor --deep` that times an all-reduce between two nodes. It prints JSON.

It is sent as text and runs in the user's environment, so it may use only Ray and Python 3.8, and
PyTorch or CuPy if it finds one.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import socket
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_MIB = 1 << 20
_BYTES = {"Gloo": 16 * _MIB, "NCCL": 256 * _MIB}
_ROUNDS = 5
_TIMEOUT_SECONDS = 150
# Replaces a buffer with its sum over both nodes, and returns its first number.
AllReduce = Callable[[], float]


class Peer:
    """One side of the all-reduce. Its buffer starts full of ones."""

    def __init__(self, library: str, backend: str) -> None:
        self._library = library
        self._backend = backend
        self._count = _BYTES[backend] // 4
        # NCCL says which network it has chosen only in its log.
        self._log = Path(tempfile.mkdtemp(), "nccl.log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(self._log))
        os.environ.pop("NCCL_DEBUG_SUBSYS", None)

    def rendezvous(self) -> Any:
        """Returns what the other side needs to find this one."""
        if self._library == "cupy":
            return importlib.import_module("cupy.cuda.nccl").get_unique_id()
        with socket.create_server(("", 0)) as probe:
            return f"tcp://{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def measure(self, rank: int, rendezvous: Any) -> dict[str, Any]:
        connect = self._with_cupy if self._library == "cupy" else self._with_torch
        all_reduce = connect(rank, rendezvous)
        all_reduce()  # the first one makes the connections
        before = _bytes_sent()
        began = time.monotonic()
        for _ in range(_ROUNDS):
            total = all_reduce()
        seconds = time.monotonic() - began
        sent = {name: count - before.get(name, 0) for name, count in _bytes_sent().items()}
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        return {
            "node": os.environ["LAUNCHER_NODE_NAME"],
            "backend": self._backend,
            "is_right": total == 2 ** (_ROUNDS + 1),
            "bytes_per_second": _ROUNDS * _BYTES[self._backend] / seconds,
            "interface": _carrier(sent, _BYTES[self._backend]),
            "network": next(iter(re.findall(r"Using network (.+)", log)), "").strip(),
            "gpu_direct": "/GDRDMA" in log,
        }

    def _with_torch(self, rank: int, address: str) -> AllReduce:
        torch = importlib.import_module("torch")
        distributed = importlib.import_module("torch.distributed")
        distributed.init_process_group(
            self._backend.lower(),
            init_method=address,
            rank=rank,
            world_size=2,
            timeout=timedelta(seconds=_TIMEOUT_SECONDS // 2),
        )
        buffer = torch.ones(self._count, device="cuda" if self._backend == "NCCL" else "cpu")

        def all_reduce() -> float:
            distributed.all_reduce(buffer)
            return float(buffer[0])

        return all_reduce

    def _with_cupy(self, rank: int, unique_id: Any) -> AllReduce:
        cupy = importlib.import_module("cupy")
        nccl = importlib.import_module("cupy.cuda.nccl")
        buffer = cupy.ones(self._count, dtype=cupy.float32)
        communicator = nccl.NcclCommunicator(2, unique_id, rank)

        def all_reduce() -> float:
            pointer = buffer.data.ptr
            stream = cupy.cuda.get_current_stream().ptr
            communicator.allReduce(
                pointer, pointer, self._count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream
            )
            return float(buffer[0])

        return all_reduce


def _bytes_sent() -> dict[str, int]:
    """Returns what each interface has sent, by the kernel's count. RDMA bypasses it.

    One without a route is left out, since it only lies under another, as a bond's member does.
    """
    routed = {line.split()[0] for line in Path("/proc/net/route").read_text().splitlines()[1:]}
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    rows = (line.strip().split(":", 1) for line in lines)
    return {name: int(counts.split()[8]) for name, counts in rows if name in routed}


def _carrier(sent: dict[str, int], least: int) -> str:
    """Names the interface that carried the traffic, or none if none has sent `least` bytes."""
    most = max(sent.values(), default=0)
    if most <= least:
        return ""
    # A VLAN's parent counts the same traffic, and a little more.
    return min((name for name in sent if sent[name] > 0.9 * most), key=lambda name: sent[name])


def _run(library: str, backend: str, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    peers = []
    for node in nodes:
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        gpus = 1 if backend == "NCCL" else 0
        actor = ray.remote(Peer).options(scheduling_strategy=here, num_cpus=0, num_gpus=gpus)
        peers.append(actor.remote(library, backend))
    rendezvous = peers[0].rendezvous.remote()
    results = [peer.measure.remote(rank, rendezvous) for rank, peer in enumerate(peers)]
    return list(ray.get(results, timeout=_TIMEOUT_SECONDS))


def _library_for(has_gpus: bool) -> str:
    """PyTorch's builds for CPUs have no NCCL, and CuPy has it only if that is installed too."""
    if importlib.util.find_spec("torch"):
        distributed = importlib.import_module("torch.distributed")
        if not has_gpus or distributed.is_nccl_available():
            return "torch"
    if has_gpus and importlib.util.find_spec("cupy"):
        with suppress(ImportError):
            if importlib.import_module("cupy.cuda.nccl").available:
                return "cupy"
    return ""


def main() -> None:
    ray.init(log_to_driver=False)
    nodes = sorted(ray.nodes(), key=lambda node: node["NodeName"])[:2]
    has_gpus = all("GPU" in node["Resources"] for node in nodes)
    library = _library_for(has_gpus)
    report: dict[str, Any] = {}
    try:
        if library:
            report["peers"] = _run(library, "NCCL" if has_gpus else "Gloo", nodes)
    except ray.exceptions.GetTimeoutError:
        report["error"] = f"it did not end in {_TIMEOUT_SECONDS} s"
    except ray.exceptions.RayError as error:
        report["error"] = str(getattr(error, "cause", error))[-600:]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
