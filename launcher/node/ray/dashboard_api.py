"""Calls Ray's dashboard. HTTP is imported late, which spares the agent some megabytes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

TIMEOUT_SECONDS = 30


def get_json(url: str, env: Mapping[str, str], body: object = None) -> Any:
    """`env` has the cluster's variables, and a `body` is posted. Raises OSError or ValueError."""
    import urllib.request

    path = env.get("RAY_AUTH_TOKEN_PATH") if env["RAY_AUTH_MODE"] == "token" else ""
    headers = {"Authorization": f"Bearer {Path(path).read_text()}"} if path else {}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    with direct.open(request, timeout=2 * TIMEOUT_SECONDS) as answer:
        return json.load(answer)


def live_entries(dashboard: str, kind: str, ended: str, env: Mapping[str, str]) -> list[Any]:
    """Returns the first actors or placement groups whose state is not `ended`."""
    query = f"limit=1000&filter_keys=state&filter_predicates=!%3D&filter_values={ended}"
    return list(get_json(f"{dashboard}/api/v0/{kind}?{query}", env)["data"]["result"]["result"])
