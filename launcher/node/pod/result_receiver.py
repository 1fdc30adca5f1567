"""Stores the results that the nodes send to the head. result_sender.py describes the protocol."""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

from ..protocol.constants import MIB
from ..protocol.log import log
from ..protocol.pod_layout import CLUSTER
from ..protocol.pod_results import GATHERED
from ..protocol.wire import MESSAGE, Link
from .result_files import Stamp
from .result_sender import LAST, SILENCE_SECONDS, UNASKED

_LARGEST_RESERVE = 10240 * MIB


class ResultReceiver:
    """What does not fit on the volume stays in the head's own pod, where a client can pull it."""

    def __init__(self, volume: Path | None) -> None:
        self._volume = volume
        self.roots = [volume, CLUSTER] if volume else [CLUSTER]
        self.is_ending = False  # whether the command needs no more room for its own writes
        self.awaited: dict[str, set[str]] = {}  # the files that each node has named, and not sent
        self.tickets: dict[str, int] = {}  # of each node's latest pass
        self.heard_at = 0.0

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        """Receives one pass."""
        node, ticket = request["node"], request["ticket"]
        awaited = self.awaited.setdefault(node, set())
        link.answer_heartbeats(SILENCE_SECONDS)
        full: set[Path] = set()  # a quota does not show in the free space, but in a failed write
        while "done" not in (message := link.receive_message()):
            self.heard_at = time.monotonic()
            if "deleted" in message:
                awaited.discard(message["deleted"])
                self._delete(f"{GATHERED}/{node}/{message['deleted']}", self.roots)
            elif "coming" in message:
                awaited.add(message["coming"])
            elif self._take(link, f"{GATHERED}/{node}/{message['file']}", message, ticket, full):
                awaited.discard(message["file"])
        self.tickets[node] = max(ticket, self.tickets.get(node, 0))
        link.send_message(done=True)

    def _take(
        self, link: Link, name: str, offer: dict[str, Any], ticket: int, full: set[Path]
    ) -> bool:
        """Answers the offer of a file. Returns whether there is a copy of that version now."""
        stamp = Stamp(*offer["stamp"])
        holder = target = None
        for root in self.roots:
            if not offer["is_rewritten"] and _is_copy(root / name, stamp):
                holder = root
            elif not target and root not in full and self._has_room(root, stamp.size, ticket):
                target = root
            if holder:
                break
        link.send_message(wanted=bool(target))
        if target:
            frames = self._frames(link)
            try:
                if _store(frames, target, name, stamp, offer["mode"]):
                    holder = target
                    self._delete(name, self.roots[self.roots.index(target) + 1 :])
            except ConnectionError:
                raise
            except OSError as error:
                log(f"cannot keep {name} in {target}: {error}")
                full.add(target)
                for _ in frames:
                    pass
        link.send_message(has_copy=bool(holder), is_settled=holder == self.roots[0])
        return bool(holder)

    def _has_room(self, root: Path, size: int, ticket: int) -> bool:
        usage = shutil.disk_usage(root)
        if root != self._volume:  # a pod that fills its node's disk is evicted
            return ticket != UNASKED and size < usage.free // 2
        is_last_chance = self.is_ending or ticket == LAST
        reserve = 0 if is_last_chance else min(usage.total // 2, _LARGEST_RESERVE)
        return size + reserve <= usage.free

    def _frames(self, link: Link) -> Iterator[bytes | bool]:
        """Yields the parts of a file, and then whether they are all of one version."""
        while True:
            try:
                kind, data = link.receive()
            except OSError as error:
                raise ConnectionError(error) from None
            self.heard_at = time.monotonic()
            if kind == MESSAGE:
                yield bool(json.loads(data)["is_whole"])
                return
            yield data

    def _delete(self, name: str, roots: list[Path]) -> None:
        for root in roots:
            with suppress(OSError):
                (root / name).unlink()
                for folder in list(Path(name).parents)[:-2]:  # a file may take a folder's name
                    (root / folder).rmdir()


def _is_copy(path: Path, stamp: Stamp) -> bool:
    try:
        return Stamp.of(path.stat())[:2] == stamp[:2]
    except OSError:
        return False


def _store(frames: Iterator[bytes | bool], root: Path, name: str, stamp: Stamp, mode: int) -> bool:
    """Replaces the earlier copy in one step, and only with a whole one."""
    draft = root / f".draft-{os.urandom(4).hex()}"
    try:
        with draft.open("wb") as file:
            while isinstance(frame := next(frames), bytes):
                file.write(frame)
        if frame:
            draft.chmod(mode & 0o777)
            os.utime(draft, ns=(stamp.modified, stamp.modified))
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(root / name)
        return frame
    finally:
        draft.unlink(missing_ok=True)
