"""How the head reaches a worker for a client: it asks for a new connection, and waits for that."""

from __future__ import annotations

import os
import queue
import socket

from ..protocol.errors import NodeError
from ..protocol.wire import Link
from ..scaling.members import Member

_CALL_BACK_SECONDS = 30


class CallBacks:
    def __init__(self) -> None:
        self._awaited: dict[str, queue.SimpleQueue[socket.socket]] = {}

    def connect(self, member: Member) -> socket.socket:
        ticket = os.urandom(16).hex()
        self._awaited[ticket] = queue.SimpleQueue()
        try:
            member.send_message(call_back=ticket)
            return self._awaited[ticket].get(timeout=_CALL_BACK_SECONDS)
        except queue.Empty:
            raise NodeError(f"it did not answer the head in {_CALL_BACK_SECONDS} s") from None
        finally:
            del self._awaited[ticket]

    def accept(self, link: Link, ticket: str) -> None:
        """Takes over the connection of a worker that has called back."""
        awaited = self._awaited.get(ticket)
        if awaited:
            awaited.put(socket.socket(fileno=link.socket.detach()))
