"""Saves a head pod's state, logs and results in ConfigMaps, so that they outlive the pod."""

from __future__ import annotations

import base64
import calendar
import gzip
import io
import json
import os
import ssl
import tarfile
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any, Callable

from ..protocol.attempt import Attempt
from ..protocol.constants import USAGE_FILE
from ..protocol.errors import NodeError
from ..protocol.pod_layout import (
    HANDOVERS,
    INPUTS,
    OFFSETS,
    RAY_RESULTS,
    RESULTS,
    key_of,
    kube_settings,
)
from ..protocol.schema import Plan
from ..protocol.worker_logs import WORKER_OUTPUT

CAPACITY = 950_000  # a ConfigMap holds 1 MiB
_MAX_READ_BYTES = 32 << 20


def retry_api(step: Callable[[], Any], seconds: float = 60) -> Any:
    """Calls `step` until it succeeds. Raises NodeError on a 404, or once `seconds` have passed."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return step()
        except OSError as error:
            if time.monotonic() > deadline or getattr(error, "code", 0) == 404:
                raise NodeError(f"cannot use the Kubernetes API: {error}") from None
        time.sleep(1)


def compressed_end(path: Path, room: int) -> tuple[int, bytes]:
    """Compresses as much of a file's end as fits in `room`. Returns its offset and the data."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size - min(size, _MAX_READ_BYTES, room * 40))
        text = file.read(size - file.tell())
    packed = gzip.compress(text, 6)
    while len(packed) > room and text:
        text = text[len(text) - int(len(text) * room / len(packed) * 0.9) :]
        packed = gzip.compress(text, 6)
    return size - len(text), packed


class PodRecord:
    """The cluster's three ConfigMaps and its timer, which are all that the pod's token may use.

    An autoscaling head may also change its RayCluster, and list pods.
    The timer is a Job that owns the RayCluster, so that its deadline removes the cluster.
    """

    def __init__(self, attempt: Attempt, plan: Plan) -> None:
        self._attempt = attempt
        self._name = kube_settings(plan)["stem"]
        self._namespace = kube_settings(plan)["namespace"]
        self._timer = f"/apis/batch/v1/namespaces/{self._namespace}/jobs/{self._name}"
        self._cluster_name = plan["name"]
        self._restarts = plan["max_restarts"]
        self._sent: dict[str, str] = {}

    def saved(self) -> dict[str, str]:
        """Returns the saved state files, by key."""
        return dict(self._call("GET", self._config_map(""))["data"])

    def save_state(self) -> None:
        """Saves the state files in one request, so that a client never sees half of an ending."""
        attempt = self._attempt
        files = [
            attempt.finished,
            attempt.outcome_file,
            attempt.ready,
            attempt.head,
            attempt.started,
            attempt.again,
            attempt.members,
            attempt.warning,
            attempt.folder / RAY_RESULTS,
            *attempt.folder.glob("nodes/*/name"),
        ]
        texts = {key_of(f): f.read_text("utf-8", "replace") for f in files if f.exists()}
        if texts != self._sent:
            self._call("PATCH", self._config_map(""), {"data": texts})
            self._sent = texts

    def retract_state(self, handovers: int) -> None:
        """Removes what this head has saved, so that the next one starts the attempt anew."""
        change = {**dict.fromkeys(self._sent), HANDOVERS: str(handovers)}
        self._call("PATCH", self._config_map(""), {"data": change})

    def save_logs(self, room: int = CAPACITY) -> None:
        """Saves the ends of the nodes' logs and usage, and of all output, in `room` bytes."""
        attempt = self._attempt
        packed = {}
        offsets = {}
        if self._restarts:  # the attempts share the room: half for the last, half for the rest
            room //= 2 * (self._restarts if attempt.again.exists() else 1)
            kept = self._call("GET", self._config_map("-logs")).get("data", {})
            offsets = json.loads(kept.get(OFFSETS, "{}"))
        nodes = sorted(attempt.folder.glob("nodes/*/log"))
        # Each cost no more than its part of what is left, and the last cost all of it.
        parts = [(path, 0.15 / len(nodes)) for path in nodes]
        usages = sorted(attempt.folder.glob(f"nodes/*/{USAGE_FILE}"))
        parts += [(path, 0.25 / len(usages)) for path in usages]
        workers = sorted(attempt.folder.glob(f"nodes/*/{WORKER_OUTPUT}"))
        parts += [(path, 0.2 / len(workers)) for path in workers]
        for path, part in [*parts, (attempt.stderr, 0.4), (attempt.stdout, 1)]:
            if path.exists():
                key = key_of(path)
                offsets[key], data = compressed_end(path, int(room * part))
                packed[key] = base64.b64encode(data).decode()
                room -= len(data)
        change = {"data": {OFFSETS: json.dumps(offsets)}, "binaryData": packed}
        self._call("PATCH", self._config_map("-logs"), change)

    def save_results(self) -> list[str]:
        """Saves the smallest files of LAUNCHER_OUTPUT_DIR that fit. Returns the others' names."""
        folder = self._attempt.output
        buffer = io.BytesIO()
        lost = []
        room = CAPACITY
        files = sorted((f.stat().st_size, f) for f in folder.rglob("*") if f.is_file())
        with tarfile.open(fileobj=buffer, mode="w:gz", dereference=True) as tar:
            for size, file in files:
                cost = 200 + (
                    len(gzip.compress(file.read_bytes(), 6)) if size < 20 * room else size
                )
                if cost > room:
                    lost.append(str(file.relative_to(folder)))
                else:
                    tar.add(file, str(file.relative_to(folder)))
                    room -= cost
        if files:
            packed = {RESULTS: base64.b64encode(buffer.getvalue()).decode()}
            self._call("PATCH", self._config_map("-results"), {"binaryData": packed})
        return lost

    def set_timer(self, seconds: int) -> None:
        """Has Kubernetes remove the cluster in `seconds` from now, even if this pod is gone."""
        timer = self._call("GET", self._timer)
        began = timer["status"].get("startTime") or timer["metadata"]["creationTimestamp"]
        used = time.time() - calendar.timegm(time.strptime(began, "%Y-%m-%dT%H:%M:%SZ"))
        limit = {"activeDeadlineSeconds": int(max(used, 0)) + seconds}
        self._call("PATCH", self._timer, {"spec": limit})

    def release(self) -> None:
        """Removes the cluster, by deleting the timer that owns its objects."""
        self._call("DELETE", self._timer, {"propagationPolicy": "Background"})

    def ray_cluster_and_pods(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        own = f"labelSelector=launcher/id%3D{self._name}"
        cluster = self._call("GET", self._ray_cluster())
        pods = self._call("GET", f"/api/v1/namespaces/{self._namespace}/pods?{own}")
        return cluster, pods["items"]

    def patch_ray_cluster(self, patch: list[dict[str, Any]]) -> None:
        self._call("PATCH", self._ray_cluster(), patch)

    def _ray_cluster(self) -> str:
        return f"/apis/ray.io/v1/namespaces/{self._namespace}/rayclusters/{self._cluster_name}"

    def _config_map(self, suffix: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/configmaps/{self._name}{suffix}"

    def _call(self, method: str, path: str, body: object = None) -> Any:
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
