"""Asks the head's JupyterLab whether anybody is working in it."""

from __future__ import annotations

import json
import math
import time
from contextlib import closing
from datetime import datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from ..protocol.constants import LOOPBACK
from ..protocol.files import load


def quiet_seconds(settings_file: Path) -> float:
    """Returns for how long no kernel or terminal has done anything. An open tab does not count."""
    found = kernels_and_terminals(settings_file)
    if any(each.get("execution_state") == "busy" for each in found):
        return 0
    moments = (each["last_activity"].replace("Z", "+00:00") for each in found)
    last = max((datetime.fromisoformat(each).timestamp() for each in moments), default=-math.inf)
    return max(0, time.time() - last)


def kernels_and_terminals(settings_file: Path) -> list[dict[str, Any]]:
    settings = load(settings_file)
    try:
        return _listed("kernels", settings) + _listed("terminals", settings) if settings else []
    except ConnectionRefusedError:  # it was shut down from its own menu
        return []


def _listed(kind: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    headers = {"Authorization": f"token {settings['IdentityProvider']['token']}"}
    with closing(HTTPConnection(LOOPBACK, settings["ServerApp"]["port"], timeout=30)) as server:
        server.request("GET", f"/api/{kind}", headers=headers)
        answer = server.getresponse()
        return [] if answer.status == 404 else list(json.load(answer))  # terminals may be off
