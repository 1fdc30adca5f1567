"""Lets each `exec`, and the tasks that it starts, keep the code that they began with."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..host.context import NodeContext
from ..host.frozen_code import write_index
from ..protocol.constants import CODE_TICKET, LARGEST_CODE_FILE, SERVED_SUFFIXES
from ..protocol.trees import Scanner, blob_of, encode, file_entry, hash_of
from ..protocol.wire import Link
from .blob_store import BlobStore, Fetch

if TYPE_CHECKING:
    from .coordinator import Coordinator


class CommandCode:
    """A node's copies of such code. Its ticket names a tree, whose paths are whole and real."""

    def __init__(self, context: NodeContext, blobs: BlobStore, fetch: Fetch) -> None:
        self._context = context
        self._blobs = blobs
        self._fetch = fetch
        self._lock = threading.Lock()

    def index_of(self, ticket: str) -> str:
        """Returns the file for hooks/frozen_code.py. Raises OSError."""
        name = ticket[len(CODE_TICKET) :]
        index = self._context.temp_dir / "code" / ticket
        with self._lock:
            if not index.exists():
                tree = self._blobs.fetch_for_good(name, self._fetch)
                folder = self._blobs.folder
                copies = {path: f"{folder}/{blob_of(entry)}" for path, entry in tree.items()}
                write_index(index, copies, [self._context.cluster], salt=name)
        return str(index)


class CodeFreezer:
    """Gives a client the ticket for the code as it is now."""

    def __init__(self, context: NodeContext, blobs: BlobStore, updates: Coordinator) -> None:
        self._context = context
        self._blobs = blobs
        self._updates = updates
        self._scanner = Scanner()
        self._last_blobs: dict[str, str] = {}
        self._tree_name = ""

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        """A client names the tree if the cluster runs in its folder, since NFS may lag behind."""
        name = request["tree"]
        try:
            self._context.cluster.rewritten.mkdir(exist_ok=True)
            if name:
                self._blobs.fetch_for_good(name, lambda names: self._blobs.fetch(link, names, {}))
            else:
                with self._updates.committing:
                    name = self._read_working_copy()
        except OSError as error:
            link.send_message(failure=str(error))
        else:
            link.send_message(ticket=CODE_TICKET + name)

    def _read_working_copy(self) -> str:
        """A file may have been edited here, in a shell or in JupyterLab."""
        top = os.path.realpath(self._context.workdir)
        blobs = {}
        for name in self._updates.sent_names():
            if name.endswith(SERVED_SUFFIXES):
                path = f"{top}/{name}"
                with suppress(FileNotFoundError, PermissionError):
                    blobs[path] = blob_of(self._scanner.entry(path, LARGEST_CODE_FILE))
        if not self._tree_name or blobs != self._last_blobs:
            self._tree_name = self._keep({path: blob for path, blob in blobs.items() if blob})
            self._last_blobs = blobs
        return self._tree_name

    def _keep(self, blobs: dict[str, str]) -> str:
        """Keeps the blob of each path for good, and returns the name of their tree."""
        self._blobs.pin(blobs.values())
        lacking = set(self._blobs.lacking(blobs.values()))
        for path in [path for path, blob in blobs.items() if blob in lacking]:
            del blobs[path]
            with suppress(FileNotFoundError, PermissionError):
                blobs[path] = self._blobs.add_file(path)
        data = encode({path: file_entry(blob) for path, blob in blobs.items()})
        self._blobs.pin([*blobs.values(), hash_of(data)])
        return self._blobs.add([data])
