"""One node's inputs: its own copies, and the links through which programs find each input."""

from __future__ import annotations

import fcntl
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from ..host.context import NodeContext
from ..host.memory import require_room_in_temp
from ..protocol.constants import MIB, RAY_NEEDS
from ..protocol.errors import NodeError
from ..protocol.files import publish_link
from ..protocol.inputs import FOLDER, Input, StoredInput, room_for
from ..protocol.log import log
from ..protocol.wire import start_thread
from . import hub_cache
from .copying import PieceSource, copy_input, latest_change, lost_input, remove_copy

_USE_SHARED = "--input in place of --local-input"


class NodeInputs:
    """As with code, every node prepares an update's inputs before any commits them."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._root = Path(context.plan["input_root"])
        self._local_root = Path(context.plan["local_inputs"])
        self._makes_links = context.is_head or not context.shares_files
        self._source = PieceSource(self._root)
        self._current: Sequence[Input] = []
        self._began = threading.Event()
        self._failure = ""

    def add_variables(self, env: dict[str, str]) -> None:
        cache = self._context.cluster.hub_cache
        if any(each["hub_folder"] for each in self._context.first_revision["inputs"]):
            if self._makes_links:
                hub_cache.link_users_cache(cache, env)
            env.update(hub_cache.variables(cache, env))

    def begin(self, source: PieceSource | None = None) -> None:
        """Gets the first inputs in the background. `source` is for a node that cannot see them."""
        context = self._context
        self._source = source or self._source
        self._current = context.first_revision["inputs"]
        local = [each for each in self._current if each["is_local"]]
        if local and context.is_temp_in_ram:
            context.staged_bytes += room_for(local)
            if context.staged_bytes + RAY_NEEDS > context.resources["memory"]:
                raise NodeError(
                    f"this node has no disk, and {room_for(local) // MIB}M of local inputs would "
                    f"leave Ray too little of its memory\ntry: more --memory, or {_USE_SHARED}"
                )
        if not (self._current and start_thread(self._get_first)):
            self._get_first()

    def has_begun(self) -> bool:
        """Raises NodeError if the first inputs cannot be had."""
        if self._began.is_set() and self._failure:
            raise NodeError(self._failure)
        return self._began.is_set()

    def prepare(self, inputs: Sequence[Input]) -> None:
        """Makes the copies that are new. Raises NodeError or OSError."""
        new = [each for each in inputs if each not in self._current]
        if new:
            self._began.wait()
            size = room_for(each for each in new if each["is_local"])
            require_room_in_temp(self._context, size, "the local inputs", _USE_SHARED)
        for item in new:
            self._provide(item)

    def commit(self, inputs: Sequence[Input]) -> None:
        if inputs != self._current:
            self._link(inputs)
            self._current = inputs

    def settle(self) -> None:
        """Removes the copies of earlier versions, and those of an update that has failed."""
        wanted = {self._stored(each).folder for each in self._current}
        roots = [self._local_root] if self._has_local_root() else []
        roots += [] if self._context.sees_input_root else [self._root]
        for root in roots if self._began.is_set() else ():
            for folder in set(root.glob(f"{FOLDER}/*")) - wanted:
                remove_copy(folder)

    def _get_first(self) -> None:
        try:
            for item in self._current:
                self._provide(item)
                if self._context.is_head and not self._is_copied(item) and not item["path"]:
                    self._require_untouched(item)
            self._link(self._current)
        except Exception as error:
            self._failure = str(error) or repr(error)
        self._began.set()

    def _has_local_root(self) -> bool:
        """Another user may have taken its name, after seeing that on one of the other nodes."""
        root = self._local_root
        return (root / FOLDER).is_dir() and root.lstat().st_uid == os.getuid()

    def _is_copied(self, item: Input) -> bool:
        return item["is_local"] or not (item["path"] or self._context.sees_input_root)

    def _stored(self, item: Input) -> StoredInput:
        """A copy has the same path on every node, since a driver tells its tasks what to read."""
        return StoredInput(self._local_root if item["is_local"] else self._root, item["sha256"])

    def _path_of(self, item: Input) -> Path:
        if item["path"] and not item["is_local"]:
            return Path(item["path"])
        return self._stored(item).files / item["name"]

    def _provide(self, item: Input) -> None:
        if item["path"] and not os.path.exists(item["path"]):
            raise NodeError(
                f"this node does not see the input {item['path']}\n"
                "try: storage that the nodes share; a SIF and a pod see only what `up` gave them"
            )
        if self._is_copied(item):
            self._copy(item)

    def _copy(self, item: Input) -> None:
        stored = self._stored(item)
        if item["is_local"] and not self._has_local_root():
            message = f"this node cannot make the folder {self._local_root} for its local inputs"
            raise NodeError(f"{message}\ntry: name a folder under `disk` in the site profile")
        stored.folder.mkdir(parents=True, exist_ok=True)
        with (stored.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # two nodes on one host share their copy
            if stored.seal.exists():
                return
            remove_copy(stored.files)
            self._require_room(item, stored.folder)
            began = time.monotonic()
            try:
                copy_input(item, self._source, stored.files)
            except OSError as error:
                raise NodeError(f"cannot copy the input {item['name']}: {error}") from None
            stored.seal.touch()
        log(f"copied the input {item['name']} in {time.monotonic() - began:.2f} s")

    def _require_room(self, item: Input, folder: Path) -> None:
        free = shutil.disk_usage(folder).free
        if room_for([item]) > free:
            base = folder.resolve().parents[2]
            raise NodeError(
                f"{base} has {free // MIB}M free, and the input {item['name']} needs "
                f"{room_for([item]) // MIB}M\n"
                f"try: {_USE_SHARED}, or name a larger folder under `disk` in the site profile"
            )

    def _require_untouched(self, item: Input) -> None:
        """A purge may have taken files while the job was queued, and a script would not notice."""
        stored = self._stored(item)
        try:
            changed_at, path = latest_change(stored.files)
            if changed_at > stored.seal.stat().st_mtime_ns:
                raise lost_input(item, f"{path} has changed, or has lost a file")
        except FileNotFoundError as error:
            raise lost_input(item, f"{error.filename} is gone") from None

    def _link(self, inputs: Sequence[Input]) -> None:
        context = self._context
        for item in inputs:
            link = context.cluster.inputs / item["name"]
            is_in_copy = context.plan["snapshot"] and item["relative"]
            usual = context.workdir / item["relative"]
            if not self._makes_links:
                for folder in (context.cluster.path, link.parent, usual.parent):
                    with suppress(OSError):
                        os.listdir(folder)  # which makes NFS forget what was in it
                continue
            publish_link(link, self._path_of(item))
            if item["hub_folder"]:
                hub_cache.add(context.cluster.hub_cache, item, link)
            if is_in_copy:
                self._link_in_working_copy(usual, link)

    def _link_in_working_copy(self, path: Path, target: Path) -> None:
        workdir = self._context.workdir
        is_inside = workdir.resolve() in (path.parent.resolve() / path.name).parents
        if not is_inside or (path.exists() and not path.is_symlink()):
            raise NodeError(
                f"the copy of the working folder has its own {path.relative_to(workdir)}, where "
                "that input belongs\ntry: a new `up`, or `rerun` with --workdir"
            )
        publish_link(path, target)
