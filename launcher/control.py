"""The client's side of the head's port."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import BinaryIO

from launcher.errors import ClusterError
from launcher.node.attempt import load
from launcher.node.wire import CHUNK, MESSAGE, STDIN, STDOUT, Link
from launcher.record import Record


def ask_to_stop(record: Record) -> bool:
    """Whether the head heard. If not, it still finds the outcome on file."""
    with suppress(ClusterError, OSError), closing(_connect(record)) as link:
        link.tell(do="stop")
        return True
    return False


def execute(
    record: Record, argv: Sequence[str], stdin: int | None, stdout: BinaryIO, stderr: BinaryIO
) -> int:
    with closing(_connect(record)) as link:
        link.tell(do="exec", argv=list(argv))
        threading.Thread(target=_forward, args=(stdin, link), daemon=True).start()
        while True:
            try:
                kind, data = link.receive()
            except OSError:
                name = record.plan.name
                raise ClusterError(
                    f"{name} went away before the command ended", hint=f"launcher status {name}"
                ) from None
            if kind == MESSAGE:
                return int(json.loads(data)["code"])
            sink = stdout if kind == STDOUT else stderr
            sink.write(data)
            sink.flush()


def _forward(stdin: int | None, link: Link) -> None:
    with suppress(OSError):
        while stdin is not None and (chunk := os.read(stdin, CHUNK)):
            link.send(STDIN, chunk)
    with suppress(OSError):
        link.send(STDIN)


def _connect(record: Record) -> Link:
    failure = f"cannot reach the head of {record.plan.name}"
    if not (head := load(record.attempt.head)):
        raise ClusterError(failure, detail="it has not started")
    try:
        return Link.to_head(head, record.key)
    except OSError as error:
        hint = "run this on a machine that can open connections to the compute nodes"
        raise ClusterError(failure, detail=str(error), hint=hint) from None
