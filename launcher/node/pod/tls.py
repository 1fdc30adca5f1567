"""Waits for a pod's certificate, where Ray must use mutual TLS, as on OpenShift AI.

Ray calls each node by its address, and reads the certificate only once. OpenShift AI 3.0 to 3.4
adds the address after the pod has started.
"""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from ..agent.agent import Agent
from ..protocol.certificates import names_address
from ..protocol.errors import NodeError
from ..protocol.log import log

_WAIT_SECONDS = 540  # the liveness probe restarts a pod that has no Ray after 630


def await_certificate(agent: Agent) -> None:
    """Returns once Ray can start on this pod's address. Raises NodeError if that takes too long."""
    if agent.env.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return
    path = Path(agent.env.get("RAY_TLS_SERVER_CERT", ""))
    address = agent.context.address
    missing = f"the certificate {path} does not name this pod's address, {address}"
    deadline = time.monotonic() + _WAIT_SECONDS

    def is_ready() -> bool:
        with suppress(OSError, ValueError):  # it is being replaced
            if names_address(path.read_text(), address):
                return True
        if time.monotonic() > deadline:
            hint = "ask the administrators whether cert-manager and KubeRay's operator run"
            raise NodeError(f"after {_WAIT_SECONDS} s, {missing}\ntry: {hint}")
        return False

    if not is_ready():
        log(f"waiting, because {missing}")
        agent.wait_for(is_ready, missing)
