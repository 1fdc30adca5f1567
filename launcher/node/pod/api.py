"""Calls the Kubernetes API from the head's pod, with the cluster's own token."""

from __future__ import annotations

import json
import math
import os
import ssl
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, Callable, TypeVar

from ..protocol.errors import NodeError
from ..protocol.pod_layout import INPUTS

T = TypeVar("T")
CONFLICT = 409
_FIRST_CALL_SECONDS = 60
_TOO_MANY_REQUESTS = 429


def retry_api(step: Callable[[], T], seconds: float = math.inf) -> T:
    """Calls `step` until it succeeds. Raises NodeError on a refusal, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return step()
        except OSError as error:
            status = status_of(error)
            is_refusal = 400 <= status < 500 and status not in (CONFLICT, _TOO_MANY_REQUESTS)
            if is_refusal or time.monotonic() > deadline:
                raise NodeError(f"cannot use the Kubernetes API: {error}") from None
        time.sleep(1)


def call_or_exit(step: Callable[[], T]) -> T:
    """For a head's first call, without which it cannot know what to do. The pod then restarts."""
    try:
        return retry_api(step, _FIRST_CALL_SECONDS)
    except NodeError as error:
        # With no record to write to, the pod's own status is all that a client can see.
        with suppress(OSError):
            Path("/dev/termination-log").write_text(f"the head {error}")
        os._exit(1)


def status_of(error: OSError) -> int:
    """Returns the HTTP status of a failed call, or 0 if the server did not answer."""
    return getattr(error, "code", 0)


def call_api(method: str, path: str, body: object = None) -> Any:
    """Returns the answer's JSON. Raises OSError if the call fails."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ["KUBERNETES_SERVICE_PORT"]
    kind = "application/json"
    if method == "PATCH":
        kind = f"application/{'json' if isinstance(body, list) else 'merge'}-patch+json"
    token = (INPUTS / "api/token").read_text().strip()
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}{path}",
        None if body is None else json.dumps(body).encode(),
        {"Authorization": f"Bearer {token}", "Content-Type": kind},
        method=method,
    )
    trust = ssl.create_default_context(cafile=INPUTS / "api/ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' CAs would not pass
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=trust),
    )
    try:
        with opener.open(request, timeout=10) as answer:
            return json.load(answer)
    except (HTTPException, ValueError) as error:
        raise ConnectionError(error) from None
