"""Reads what Ray's worker processes have printed on one of a cluster's nodes."""

from __future__ import annotations

import time
from pathlib import Path
from typing import BinaryIO, Protocol

from launcher.hosts import Host
from launcher.node.protocol.worker_logs import (
    FILE_LIMIT,
    LEFT_OUT,
    PATTERN,
    WORKER_OUTPUT,
    Part,
    WorkerLogs,
)
from launcher.state.folder_store import RAY_LOGS
from launcher.state.logs import LogTail
from launcher.state.store import ClusterStore
from launcher.util.progress import log
from launcher.util.units import show_size

_POLL_SECONDS = 2


class WorkerTail(Protocol):
    @property
    def has_output(self) -> bool: ...

    def copy_new_output(self) -> None: ...


def worker_tail(store: ClusterStore, folder: Path, node: str, sink: BinaryIO) -> WorkerTail:
    """Returns what copies to `sink` the workers' output of the node that has this folder."""
    root = store.site_root
    if root:
        return _CopiedLogs(store, root.host, folder / RAY_LOGS, node, sink)
    # With no shared folder, the node has merged them and sent them to the head.
    return LogTail(store, folder / WORKER_OUTPUT, sink)


class _CopiedLogs(WorkerLogs):
    """The copies that a node keeps of Ray's logs, in the cluster's folder."""

    def __init__(
        self, store: ClusterStore, host: Host, folder: Path, node: str, sink: BinaryIO
    ) -> None:
        super().__init__(folder, node)
        self.has_output = False
        self._store = store
        self._host = host
        self._sink = sink
        self._next_poll = 0.0
        self._warnings: set[str] = set()

    def copy_new_output(self) -> None:
        # A node may have thousands of logs, and shared storage is slow.
        if time.monotonic() < self._next_poll and not self._is_ending():
            return
        for text in self.new_output():
            self._sink.write(text)
            self._sink.flush()
            self.has_output = True
        self._next_poll = time.monotonic() + _POLL_SECONDS

    def sizes(self) -> dict[Path, int]:
        marker = self.folder / LEFT_OUT
        top = self._store.folder
        logs = self._host.glob(self.folder, PATTERN, awaited_in=top)
        files = self._host.stat(*logs) if logs else {}
        if self._host.stat(marker, awaited_in=top):
            self._warn_once("its workers printed more than it keeps, so some logs are missing")
        if any(file.size >= FILE_LIMIT for file in files.values()):
            limit = show_size(FILE_LIMIT)
            self._warn_once(f"a log over {limit} lacks its middle, and cannot be followed further")
        return {path: file.size for path, file in files.items()}

    def read(self, parts: list[Part]) -> list[bytes]:
        # Most logs are short, and over ssh they all come in one round trip.
        new = [part.path for part in parts if not part.offset]
        whole = dict(zip(new, self._host.read(*new), strict=True))
        return [
            self._host.read_from(*part) if part.offset else (whole[part.path] or b"")[: part.length]
            for part in parts
        ]

    def _is_ending(self) -> bool:
        state = self._store.read_state()
        return bool(state.outcome or state.ending)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s: %s", self._node, text)
