"""A cluster's folder as a client sees it on Kubernetes: ConfigMaps, and the head while it lives."""

from __future__ import annotations

import base64
import gzip
import json
import socket
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.login import log_in_to
from launcher.backends.kuberay.manifests import RECORD_SUFFIXES, STEM_LABEL
from launcher.config.plan import Plan
from launcher.errors import AccessError, ClusterError
from launcher.hosts.base import Dial, Gap, Host, Output, Word
from launcher.node.attempt import load
from launcher.node.pod_layout import CLUSTER
from launcher.node.pod_record import CLAIM, OFFSETS, RESULTS, key_of
from launcher.node.wire import Link
from launcher.state import head_client
from launcher.util import paths
from launcher.util.files import write_json
from launcher.util.progress import log

_PATIENCE_SECONDS = 15


@cache
def api_for(server: str, context: str, insist: bool, namespace: str) -> Api:
    return Api(log_in_to(server, context, insist), namespace)


class Store(Host):
    pace = 4.0

    def __init__(self, plan: Plan) -> None:
        assert plan.kube
        self._name, self._kube = plan.name, plan.kube
        # What `down` saves of the record before it removes that.
        self._copy = paths.state_dir() / "kubernetes" / f"{plan.kube.stem}.json"
        self._files: dict[str, str] = {}
        self._reader: Link | None = None
        self._final_logs: Object | None = None
        self._silent_since, self._warned = 0.0, False

    @cached_property
    def api(self) -> Api:
        kube = self._kube
        return api_for(kube.server, kube.context, kube.context_was_named, kube.namespace)

    @property
    def environ(self) -> Mapping[str, str]:
        return {}

    def patiently(self) -> AbstractContextManager[None]:
        return nullcontext() if self._copy.exists() else self.api.retrying.patiently()

    def read(self, *paths: Path) -> list[bytes | None]:
        self._files = dict(self._map("").get("data", {}))
        if CLAIM in self._files:
            self._files[f"{self._attempt}.outcome"] = self._files[CLAIM]
        texts = (self._files.get(key_of(path)) for path in paths)
        return [None if text is None else text.encode() for text in texts]

    def write(self, path: Path, data: bytes) -> None:
        self._files[key_of(path)] = data.decode()
        self.api.patch("configmaps", self._kube.stem, {"data": {key_of(path): data.decode()}})

    def read_from(self, path: Path, offset: int, limit: int) -> bytes:
        if offset < 0:
            return b""  # the ends of the job script's logs, and there is no job script
        if not self._files:
            self.read()
        if (
            key_of(path).startswith(f"{self._attempt}.")
            and not self._is_over()
            and f"{self._attempt}.head.json" in self._files
        ):
            try:
                data, self._silent_since = self._read_live(path, offset, limit), 0.0
            except (OSError, ClusterError) as error:
                return self._read_without_head(path, offset, error)[:limit]
            return data
        return self._read_saved(path, offset)[:limit]

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        return []

    def results(self) -> bytes:
        """A .tar.gz of the results that the head could keep, if any."""
        return base64.b64decode(self._map("-results").get("binaryData", {}).get(RESULTS, ""))

    def dials(self) -> list[Dial]:
        def forward(_: str, port: int) -> socket.socket:
            selector = f"{STEM_LABEL}={self._kube.stem},ray.io/node-type=head"
            for pod in self.api.find("pods", labelSelector=selector):
                if pod["status"].get("phase") == "Running":
                    return self.api.forward(pod["metadata"]["name"], port)
            raise ConnectionError("its pod is not running")

        return [forward]

    def output(self, script: str, *arguments: Word, data: bytes = b"") -> Output:
        argv = ["bash", "-c", script, "bash", *map(str, arguments)]
        return head_client.output_of(self.route(), argv, data)

    def bash(self, script: str, *arguments: Word) -> socket.socket:
        raise ClusterError("a pod is reached with `launcher exec`")

    def attach(self, script: Path) -> int:
        raise ClusterError("a pod is reached with `launcher exec`")

    @cached_property
    def secrets(self) -> dict[str, Any]:
        if not (found := self.api.get("secrets", self._kube.stem)):
            raise ClusterError(f"{self._name} has ended", hint=f"launcher status {self._name}")
        return dict(json.loads(base64.b64decode(found["data"]["secrets.json"])))

    def route(self) -> head_client.Route:
        head = json.loads(self._files[f"{self._attempt}.head.json"])
        return head_client.Route(
            f"the head of {self._name}", head, self.secrets["key"], self.dials()
        )

    def keep_copy(self) -> None:
        if not self._copy.exists():
            maps = {suffix: self._map(suffix) for suffix in RECORD_SUFFIXES}
            kept = {s: {k: m.get(k, {}) for k in ("data", "binaryData")} for s, m in maps.items()}
            if maps[""]:
                write_json(self._copy, {"version": 1, "maps": kept}, 0o600)

    def _map(self, suffix: str) -> Object:
        if copy := load(self._copy):
            return dict(copy["maps"][suffix])
        return self.api.get("configmaps", self._kube.stem + suffix) or {}

    @property
    def _attempt(self) -> str:
        return f"attempts.{1 + sum(key.endswith('.again') for key in self._files)}"

    def _is_over(self) -> bool:
        return any(f"{self._attempt}.{end}" in self._files for end in ("finished", "ended.json"))

    def _read_live(self, path: Path, offset: int, limit: int) -> bytes:
        if not self._reader:
            try:
                self._reader = self.route().open()
            except AccessError as error:
                if "portforward" not in error.detail:
                    raise
                raise ClusterError(error.message, detail=error.detail) from None
            self._reader.socket.settimeout(60)
            self._reader.send_message(do="read")
        self._reader.send_message(path=str(path.relative_to(CLUSTER)), offset=offset, limit=limit)
        return self._reader.receive()[1]

    def _read_without_head(self, path: Path, offset: int, error: Exception) -> bytes:
        self._drop_reader()
        self._silent_since = self._silent_since or time.monotonic()
        following = self.api.retrying.is_patient
        if following and time.monotonic() < self._silent_since + _PATIENCE_SECONDS:
            return b""  # it may just be ending
        if not self._warned:
            log.warning("the output will lag, as only the saved part can be read: %s", error)
            self._warned = True
        # What was saved so far is less than will be at the end, so a follower skips nothing yet.
        with suppress(Gap) if following else nullcontext():
            return self._read_saved(path, offset)
        return b""

    def _read_saved(self, path: Path, offset: int) -> bytes:
        self._drop_reader()
        saved = self._final_logs or self._map("-logs")
        self._final_logs = saved if self._is_over() else None
        if not (packed := saved.get("binaryData", {}).get(key_of(path))):
            return b""
        if offset < (start := json.loads(saved["data"][OFFSETS])[key_of(path)]):
            raise Gap(start)
        return gzip.decompress(base64.b64decode(packed))[offset - start :]

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None
