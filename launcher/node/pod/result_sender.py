"""Sends a pod's results to the head: now and then, when the head asks, and as the pod ends.

Each pass has a connection of its own. It names the files that are `deleted` and those that are
`coming`, and then offers each `file`. The head says if it is `wanted`, and where it was kept.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import closing, suppress
from typing import BinaryIO, Callable

from ..host.context import NodeContext
from ..host.periodic import every
from ..protocol.constants import MIB
from ..protocol.pod_layout import kube_settings
from ..protocol.wire import STDIN, Link
from .result_files import CLOCK_TICK, Stamp, places_of, unsafe_files

# A pass has a ticket: the number of the head's request, or one of these.
UNASKED = 0
LAST = 1 << 62
SILENCE_SECONDS = 180  # in which a large file may be flushed to a slow volume
_PERIOD_SECONDS = 5
_REST_FACTOR = 10  # a large folder is passed over less often, to leave the pod to its work
_TRIES = 3


class ResultSender:
    def __init__(self, context: NodeContext, node: str, connect: Callable[[], Link]) -> None:
        self._context = context
        self._node = node
        self._connect = connect
        self._lock = threading.Lock()
        self._offered: set[str] = set()
        self._kept: dict[str, Stamp] = {}
        self._rests_until = 0.0

    def start(self) -> None:
        """Begins the regular passes, if the head has a volume to keep the files on."""
        if kube_settings(self._context.plan)["lasting"]:
            every(_PERIOD_SECONDS, self._send_if_rested)

    def send(self, ticket: int) -> None:
        """Makes one pass. The head itself reports one that does not arrive."""
        with self._lock, suppress(OSError):
            files = unsafe_files(self._context)
            deleted = self._offered - files.keys()
            changed = [name for name, stamp in files.items() if stamp != self._kept.get(name)]
            if not (changed or deleted or ticket):
                return
            changed.sort(key=files.__getitem__)  # the small ones first, in case room runs out
            with closing(self._connect()) as link:
                link.answer_heartbeats(SILENCE_SECONDS)
                link.send_message(do="results", node=self._node, ticket=ticket)
                for name in deleted:
                    self._send_deletion(link, name)
                for name in changed:
                    link.send_message(coming=name)
                for name in changed:
                    self._send_file(link, name, _TRIES if ticket else 1)
                link.send_message(done=True)
                link.receive_message()

    def _send_if_rested(self) -> None:
        began = time.monotonic()
        if began >= self._rests_until:
            self.send(UNASKED)
            self._rests_until = began + _REST_FACTOR * (time.monotonic() - began)

    def _send_deletion(self, link: Link, name: str) -> None:
        link.send_message(deleted=name)
        self._offered.discard(name)
        self._kept.pop(name, None)

    def _send_file(self, link: Link, name: str, tries: int) -> None:
        place, _, path = name.partition("/")
        for _ in range(tries):
            try:
                file = (places_of(self._context)[place] / path).open("rb")
            except FileNotFoundError:
                self._send_deletion(link, name)
                return
            except OSError:  # the head goes on counting it as one that has not come
                self._offered.add(name)
                return
            with file:
                if self._offer(link, name, file):
                    return

    def _offer(self, link: Link, name: str, file: BinaryIO) -> bool:
        """Returns whether the head has this version of the file now."""
        facts = os.fstat(file.fileno())
        stamp = Stamp.of(facts)
        is_rewritten = self._kept.get(name, stamp) != stamp
        self._offered.add(name)
        link.send_message(file=name, stamp=stamp, mode=facts.st_mode, is_rewritten=is_rewritten)
        if link.receive_message()["wanted"]:
            time.sleep(min(max(facts.st_ctime + CLOCK_TICK - time.time(), 0), CLOCK_TICK))
            left = stamp.size
            while chunk := file.read(min(left, MIB)):
                link.send(STDIN, chunk)
                left -= len(chunk)
            link.send_message(is_whole=not left and stamp == Stamp.of(os.fstat(file.fileno())))
        answer = link.receive_message()
        if answer["is_settled"]:
            self._kept[name] = stamp
        return bool(answer["has_copy"])
