"""Measures this node's own GPUs."""

from __future__ import annotations

import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Mapping, NamedTuple

from ..host import gpus
from ..host.children import Children
from ..protocol.constants import MIB

# A program, since loading NVIDIA's library would double the agent's memory.
_NVIDIA_SMI = [
    "nvidia-smi",
    "--query-gpu=index,uuid,utilization.gpu,memory.used",
    "--format=csv,noheader,nounits",
]
_NVIDIA_SMI_SECONDS = 20
_AMD_DEVICES = Path("/sys/class/drm")


class GpuUse(NamedTuple):
    busy: float  # the mean over the GPUs, from 0 to 1
    memory: int  # their sum, in bytes


def read_gpus(
    count: int, vendors_own: str, env: Mapping[str, str], children: Children
) -> GpuUse | None:
    """Returns what the node's `count` GPUs do now, or None if the driver does not say."""
    with suppress(OSError, ValueError):  # a slice of a GPU reports "[N/A]"
        if gpus.is_amd(vendors_own, env):
            return _of_own(_amd_gpus(), count, env.get(gpus.HIP, ""))
        return _of_own(_nvidia_gpus(env, children), count, env.get(gpus.CUDA, ""))
    return None


def _of_own(found: Mapping[tuple[str, ...], GpuUse], count: int, listed: str) -> GpuUse | None:
    """`found` has every GPU that can be seen, by its names. Some may be other users'."""
    names = set(listed.split(",")[:count])
    own = [use for key, use in found.items() if len(found) == count or names.intersection(key)]
    if len(own) != count:
        return None
    return GpuUse(sum(use.busy for use in own) / count, sum(use.memory for use in own))


def _nvidia_gpus(env: Mapping[str, str], children: Children) -> dict[tuple[str, ...], GpuUse]:
    quiet = subprocess.DEVNULL
    child = children.spawn(_NVIDIA_SMI, env=env, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    assert child.popen and child.popen.stdout
    deadline = threading.Timer(_NVIDIA_SMI_SECONDS, child.popen.kill)  # a faulty GPU can hang it
    deadline.daemon = True
    deadline.start()
    with child.popen.stdout as output:
        rows = [line.split(", ") for line in output.read().decode().splitlines()]
    deadline.cancel()
    return {
        (index, uuid): GpuUse(int(busy) / 100, int(memory) * MIB)
        for index, uuid, busy, memory in rows
    }


def _amd_gpus() -> dict[tuple[str, ...], GpuUse]:
    found: dict[tuple[str, ...], GpuUse] = {}
    for index, name in enumerate(gpus.usable_render_devices()):
        folder = _AMD_DEVICES / name / "device"
        busy = int((folder / "gpu_busy_percent").read_text())
        found[(str(index),)] = GpuUse(busy / 100, int((folder / "mem_info_vram_used").read_text()))
    return found
