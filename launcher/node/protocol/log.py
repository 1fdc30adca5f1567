"""The log of the node that this process runs on."""

import os
import time
from contextlib import suppress


def log(text: str) -> None:
    """Writes a line to the node's log."""
    with suppress(OSError):  # a full disk must not end the node
        os.write(1, f"{time.strftime('%H:%M:%S')} {text}\n".encode(errors="replace"))
