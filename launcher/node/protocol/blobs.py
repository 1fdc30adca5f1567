"""Sends blobs over a link. A blob is a file's contents or a tree, and its name is its SHA-256.

The receiver says which blobs it wants, as often as it needs to, and then gives its answer.
"""

from __future__ import annotations

import zlib
from typing import IO, Any, Callable, Iterator

from .wire import STDIN, Link

CHANGED_MEANWHILE = "a file changed while it was being sent"
_CHUNK = 1 << 20


def send_wanted(link: Link, open_blob: Callable[[str], IO[bytes]]) -> dict[str, Any]:
    """Sends each blob that the other end asks for, and returns that end's answer."""
    while True:
        message: dict[str, Any] = link.receive_message()
        if "wanted" not in message:
            return message
        for name in message["wanted"]:
            with open_blob(name) as file:
                while chunk := file.read(_CHUNK):
                    # A large file is seldom text, and compressing it would take longer.
                    link.send(STDIN, zlib.compress(chunk, level=int(len(chunk) < _CHUNK)))
            link.send(STDIN)


def receive_blob(link: Link) -> Iterator[bytes]:
    return map(zlib.decompress, link.receive_file())
