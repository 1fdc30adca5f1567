"""Leaves a node's GPUs in the one variable that Ray narrows for each task."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Mapping

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
_OTHER_LISTS = ("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_RENDER_DEVICES = Path("/dev/dri")


def keep_one_variable(env: dict[str, str], vendors_own: str) -> None:
    """Removes every list of GPUs from `env` but the vendor's own.

    A scheduler that does not know the vendor sets them all, which Ray and verl refuse on AMD.
    """
    lists = {name: env.pop(name) for name in (ROCR, HIP, CUDA) if name in env}
    if not lists:
        return
    for name in _OTHER_LISTS:
        env.pop(name, None)
    if vendors_own == CUDA and CUDA in lists:
        env[CUDA] = lists[CUDA]
    else:
        env[HIP] = _as_hip_counts(next(iter(lists.values())))


def hide_unless_listed(env: dict[str, str], vendors_own: str) -> None:
    """A job without GPUs gets no list, and could use other users' where no cgroup hides them."""
    if CUDA not in env and HIP not in env:
        env[vendors_own] = ""


def is_amd(vendors_own: str, env: Mapping[str, str]) -> bool:
    """Either the profile or the scheduler may say so. A pod gets no list of its GPUs."""
    return vendors_own == HIP or HIP in env


def assign(env: dict[str, str], vendors_own: str, devices: list[str]) -> None:
    """Makes `devices` the only GPUs that `env` lists."""
    for name in (ROCR, HIP, CUDA, *_OTHER_LISTS):
        env.pop(name, None)
    env[vendors_own] = ",".join(devices)


def _as_hip_counts(listed: str) -> str:
    """HIP numbers the GPUs that it can open from 0, so a cgroup that hides some renumbers them."""
    count = len(listed.split(","))
    if listed and listed != "NoDevFiles" and count == len(usable_render_devices()):
        return ",".join(map(str, range(count)))
    return listed


def usable_render_devices() -> list[str]:
    """Returns the names of the GPUs' devices that this process can open, in order."""
    names = []
    for device in sorted(_RENDER_DEVICES.glob("renderD*")):
        with suppress(OSError):  # a cgroup's rule shows only when the device is opened
            os.close(os.open(device, os.O_RDWR))
            names.append(device.name)
    return names
