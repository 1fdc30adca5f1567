"""One node's blobs; see protocol/blobs.py."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Callable, Collection, Iterable, Mapping

from ..protocol.blobs import CHANGED_MEANWHILE, receive_blob
from ..protocol.trees import Tree, blobs_in
from ..protocol.wire import CHUNK, Link

# Makes sure that the node has these blobs, or raises OSError.
Fetch = Callable[[Collection[str]], None]


class BlobStore:
    """Several threads may use it at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names: set[str] = set(os.listdir(folder)) if folder.exists() else set()
        self._pinned: set[str] = set()
        self._pruning = threading.Lock()

    def open(self, name: str) -> IO[bytes]:
        return (self.folder / name).open("rb")

    def tree(self, name: str) -> Tree:
        with self.open(name) as file:
            return dict(json.load(file))

    def add(self, chunks: Iterable[bytes]) -> str:
        """Returns the new blob's name."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = f"{self.folder}/.{threading.get_ident()}"
        digest = hashlib.sha256()
        try:
            with open(draft, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
        except OSError:
            Path(draft).unlink(missing_ok=True)
            raise
        name = digest.hexdigest()
        if name in self._names:  # its time stays, so that its bytecode does too
            os.unlink(draft)
        else:
            os.replace(draft, f"{self.folder}/{name}")
        self._names.add(name)
        return name

    def add_file(self, path: str) -> str:
        with open(path, "rb", buffering=0) as file:
            return self.add(iter(partial(file.read, CHUNK), b""))

    def lacking(self, names: Iterable[str]) -> list[str]:
        return sorted({name for name in names if name not in self._names})

    def fetch(self, link: Link | None, names: Collection[str], nearby: Mapping[str, str]) -> None:
        """Gets the missing blobs, from the paths in `nearby` or else from the link's other end."""
        for name in self.lacking(nearby.keys() & names):
            with suppress(OSError):
                self.add_file(nearby[name])
        wanted = self.lacking(names)
        failure = None
        if wanted and link:
            link.send_message(wanted=wanted)
            for _ in wanted:
                chunks = receive_blob(link)
                try:
                    self.add(chunks)
                except OSError as error:
                    failure = error
                    for _ in chunks:  # the sender hears of a full disk only once it has finished
                        pass
        if self.lacking(wanted):
            raise failure or FileNotFoundError(CHANGED_MEANWHILE)

    def fetch_for_good(self, tree_name: str, fetch: Fetch) -> Tree:
        """Returns a tree, once it and all of its files are here and pinned."""
        self.pin([tree_name])
        fetch([tree_name])
        tree = self.tree(tree_name)
        names = blobs_in(tree.values())
        self.pin(names)
        fetch(names)
        return tree

    def pin(self, names: Iterable[str]) -> None:
        """Keeps these blobs for as long as the agent runs, since a command may read them."""
        with self._pruning:
            self._pinned.update(names)

    def prune(self, kept: Collection[str]) -> None:
        with self._pruning:
            for name in self._names.difference(kept, self._pinned):
                self._names.remove(name)
                with suppress(OSError):
                    (self.folder / name).unlink()
