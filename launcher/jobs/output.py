"""Copies a job's output from Ray's dashboard, by polling at first and then as a stream."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from launcher.errors import JobError
from launcher.util.progress import log
from launcher.util.retry import backoff

if TYPE_CHECKING:
    from launcher.jobs.endpoint import Endpoint

# Ray's stream of a log lags by a second or two, which is much for a short job. So it comes later.
_POLLING_SECONDS = 15
_MOST_POLLED = 100_000  # letters
_EARLY_PAUSE = 0.15


class JobOutput:
    """Writes each part of a log once, however often the log is read from its start."""

    def __init__(self, endpoint: Endpoint, job_path: str, sink: BinaryIO) -> None:
        self._endpoint = endpoint
        self._path = f"{job_path}/logs"
        self._sink = sink
        self._shown = 0
        self._has_warned = False

    def copy(self) -> None:
        """Writes what is new. Raises JobError if Ray cannot give the log."""
        self._add(0, self._endpoint.get(self._path)["logs"])

    def follow(self, has_ended: Callable[[], bool], await_output: Callable[[], bool]) -> None:
        """`await_output` returns once Ray is worth asking again, and False after a quiet wait."""
        if not self._poll_at_first(has_ended, await_output):
            pauses = backoff(0.25, 1.3, 10)
            pause = next(pauses)
            while not has_ended():
                if not self._stream():  # some proxies block WebSockets
                    self._poll()
                    pause = next(pauses)
                time.sleep(pause)
        self._poll()

    def _poll_at_first(
        self, has_ended: Callable[[], bool], await_output: Callable[[], bool]
    ) -> bool:
        """Returns whether the job has ended meanwhile."""
        deadline = time.monotonic() + _POLLING_SECONDS
        while not has_ended():
            if time.monotonic() > deadline or self._shown > _MOST_POLLED:
                return False
            needs_pause = await_output()
            self._poll()
            if needs_pause:
                time.sleep(_EARLY_PAUSE)
        return True

    def _poll(self) -> None:
        try:
            self.copy()
        except JobError as error:  # Ray fails on a log that is not UTF-8
            if not self._has_warned:
                log.warning("the rest of the output is missing: %s", error)
            self._has_warned = True

    def _stream(self) -> bool:
        """Streams the log from its start over a WebSocket. Returns whether anything arrived."""
        import websocket

        errors = (OSError, websocket.WebSocketException)
        endpoint = self._endpoint
        url = re.sub("^http", "ws", endpoint.url) + f"{self._path}/tail"
        options: dict[str, Any] = {"sslopt": {"context": endpoint.trust}, "redirect_limit": 0}
        if endpoint.is_local:
            options["http_no_proxy"] = ["*"]
        try:
            stream = websocket.create_connection(
                url, 10, header=endpoint.headers, suppress_origin=True, **options
            )
        except errors:
            return False
        stream.settimeout(120)  # a dead connection may never report an error
        position = 0
        with closing(stream):
            while True:
                text = ""
                with suppress(*errors):
                    text = str(stream.recv())
                if not text:
                    return position > 0
                self._add(position, text)
                position += len(text)

    def _add(self, position: int, text: str) -> None:
        new = text[max(0, self._shown - position) :]
        if new:
            self._sink.write(new.encode(errors="replace"))
            self._sink.flush()
            self._shown += len(new)
