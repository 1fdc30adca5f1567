"""The table [kubernetes] of a site profile."""

from __future__ import annotations

from typing import Any

import msgspec

from launcher.config.platform import ACCELERATORS, DEFAULT_GPU_VENDOR
from launcher.sites.model import GpuVendor, Quantity, in_seconds

_USUAL_GPUS = ACCELERATORS[DEFAULT_GPU_VENDOR].kubernetes_resource


class KubernetesRules(msgspec.Struct, frozen=True):
    gpus: str = _USUAL_GPUS
    routes: bool = False
    pull_registry: str = ""
    queue_timeout: Quantity = "7d"
    patch: dict[str, Any] = {}

    def __post_init__(self) -> None:
        in_seconds(self.queue_timeout)

    def vendor_or(self, default: GpuVendor) -> GpuVendor:
        """Returns the vendor that `gpus` implies, if the profile has changed it."""
        domain = self.gpus.partition("/")[0]
        for vendor, accelerator in ACCELERATORS.items():
            if self.gpus != _USUAL_GPUS and accelerator.kubernetes_resource == f"{domain}/gpu":
                return vendor
        return default

    def resource_of(self, vendor: GpuVendor) -> str:
        """Returns the resource that counts a vendor's GPUs."""
        return ACCELERATORS[vendor].kubernetes_resource if self.gpus == _USUAL_GPUS else self.gpus

    @property
    def queue_seconds(self) -> int:
        return in_seconds(self.queue_timeout)
