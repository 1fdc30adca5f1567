"""What of a head pod's folder outlives it: ConfigMaps, written through the cluster's own API."""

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

from .attempt import Attempt
from .context import Failure
from .pod_layout import CLUSTER, INPUTS

OFFSETS, RESULTS = "offsets.json", "results.tar.gz"
# The head never writes this key, so a client's claim needs no lock to come first.
CLAIM = "claim"
ROOM = 950_000  # a ConfigMap holds 1 MiB
_MOST_READ = 32 << 20


def key_of(path: Path) -> str:
    return ".".join(path.relative_to(CLUSTER).parts)


def retry_api(step: Callable[[], Any], seconds: float = 60) -> Any:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return step()
        except OSError as error:
            if time.monotonic() > deadline or getattr(error, "code", 0) == 404:
                raise Failure(f"cannot use the Kubernetes API: {error}") from None
        time.sleep(1)


def compressed_end(path: Path, room: int) -> tuple[int, bytes]:
    """As much of a file's end as fits in `room` once compressed, and where that part begins."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size - min(size, _MOST_READ, room * 40))
        text = file.read(size - file.tell())
    packed = gzip.compress(text, 6)
    while len(packed) > room and text:
        text = text[len(text) - int(len(text) * room / len(packed) * 0.9) :]
        packed = gzip.compress(text, 6)
    return size - len(text), packed


class PodRecord:
    """Its token is good for these three ConfigMaps and for the timer, and for nothing else."""

    def __init__(self, attempt: Attempt, plan: dict[str, Any]) -> None:
        self._attempt = attempt
        self._name, self._namespace = plan["kube"]["stem"], plan["kube"]["namespace"]
        self._timer = f"/apis/batch/v1/namespaces/{self._namespace}/jobs/{self._name}"
        self._restarts: int = plan["max_restarts"]
        self._sent: dict[str, str] = {}

    def saved(self) -> dict[str, str]:
        return dict(self._call("GET", self._map(""))["data"])

    def save_signs(self) -> None:
        """The small files, all in one change, so that a client never sees half of an ending."""
        attempt = self._attempt
        files = [attempt.finished, attempt.outcome_file, attempt.ready, attempt.head]
        files += [attempt.started, attempt.again, attempt.members, attempt.warning]
        files += [*attempt.folder.glob("nodes/*/name")]
        texts = {key_of(f): f.read_text("utf-8", "replace") for f in files if f.exists()}
        if texts != self._sent:
            self._call("PATCH", self._map(""), {"data": texts})
            self._sent = texts

    def save_logs(self, room: int = ROOM) -> None:
        attempt, packed, offsets = self._attempt, {}, {}
        if self._restarts:  # the attempts share the room: half for the last, half for the rest
            room //= 2 * (self._restarts if attempt.again.exists() else 1)
            kept = self._call("GET", self._map("-logs")).get("data", {})
            offsets = json.loads(kept.get(OFFSETS, "{}"))
        nodes = sorted(attempt.folder.glob("nodes/*/log"))
        # Each takes no more than its part of what is left, and the last takes all of it.
        parts = [(log, 0.15 / len(nodes)) for log in nodes]
        for path, part in [*parts, (attempt.stderr, 0.4), (attempt.stdout, 1)]:
            if path.exists():
                key = key_of(path)
                offsets[key], data = compressed_end(path, int(room * part))
                packed[key], room = base64.b64encode(data).decode(), room - len(data)
        change = {"data": {OFFSETS: json.dumps(offsets)}, "binaryData": packed}
        self._call("PATCH", self._map("-logs"), change)

    def save_results(self) -> list[str]:
        """Keeps the smallest files of LAUNCHER_OUTPUT_DIR that fit, and names the rest."""
        folder, buffer, lost, room = self._attempt.output, io.BytesIO(), [], ROOM
        files = sorted((f.stat().st_size, f) for f in folder.rglob("*") if f.is_file())
        with tarfile.open(fileobj=buffer, mode="w:gz", dereference=True) as tar:
            for size, file in files:
                takes = 200 + (
                    len(gzip.compress(file.read_bytes(), 6)) if size < 20 * room else size
                )
                if takes > room:
                    lost.append(str(file.relative_to(folder)))
                else:
                    tar.add(file, str(file.relative_to(folder)))
                    room -= takes
        if files:
            packed = {RESULTS: base64.b64encode(buffer.getvalue()).decode()}
            self._call("PATCH", self._map("-results"), {"binaryData": packed})
        return lost

    def set_timer(self, seconds: int) -> None:
        """Kubernetes itself removes the cluster this long from now, whatever becomes of us."""
        timer = self._call("GET", self._timer)
        began = timer["status"].get("startTime") or timer["metadata"]["creationTimestamp"]
        used = time.time() - calendar.timegm(time.strptime(began, "%Y-%m-%dT%H:%M:%SZ"))
        limit = {"activeDeadlineSeconds": int(max(used, 0)) + seconds}
        self._call("PATCH", self._timer, {"spec": limit})

    def release(self) -> None:
        """The timer owns the RayCluster and all that it needs."""
        self._call("DELETE", self._timer, {"propagationPolicy": "Background"})

    def _map(self, suffix: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/configmaps/{self._name}{suffix}"

    def _call(self, method: str, path: str, body: object = None) -> Any:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        token = (INPUTS / "api/token").read_text().strip()
        request = urllib.request.Request(
            f"https://{f'[{host}]' if ':' in host else host}:{port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {token}", "Content-Type": kind},
            method=method,
        )
        trust = ssl.create_default_context(cafile=INPUTS / "api/ca.crt")
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older clusters' CAs would not pass
        direct = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        try:
            with urllib.request.build_opener(*direct).open(request, timeout=10) as answer:
                return json.load(answer)
        except (HTTPException, ValueError) as error:
            raise ConnectionError(error) from None
