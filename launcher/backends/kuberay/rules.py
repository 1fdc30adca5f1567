"""The table [kubernetes] of a site profile."""

from __future__ import annotations

from typing import Any

import msgspec

from launcher.config.platform import ACCELERATORS, DEFAULT_GPU_VENDOR
from launcher.sites.model import Quantity, in_seconds


class KubernetesRules(msgspec.Struct, frozen=True):
    gpus: str = ACCELERATORS[DEFAULT_GPU_VENDOR].kubernetes_resource
    routes: bool = False
    pull_registry: str = ""
    queue_timeout: Quantity = "7d"
    patch: dict[str, Any] = {}

    def __post_init__(self) -> None:
        in_seconds(self.queue_timeout)

    @property
    def queue_seconds(self) -> int:
        return in_seconds(self.queue_timeout)
