"""What a revision means on one node: its working folder, inputs, packages and environment."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from typing import Iterable

from ..host.context import NodeContext
from ..host.memory import require_room_in_temp
from ..inputs.node_inputs import NodeInputs
from ..protocol import projects
from ..protocol.files import load, publish
from ..protocol.schema import Objections, Revision
from ..protocol.trees import (
    FOLDER,
    SENT_SUFFIX,
    SYNCED_SUFFIX,
    Tree,
    blobs_in,
    changed_names,
    file_entry,
)
from .blob_store import BlobStore, Fetch
from .environments import Environments
from .synced_folder import SyncedFolder

# These hold no modules, and the client has checked what is in them.
_DATA_FOLDERS = ("bin", "etc", "include", "share")


class NodeCopy:
    """It is used by one thread at a time. Each method may raise OSError or NodeError."""

    def __init__(
        self, context: NodeContext, blobs: BlobStore, environments: Environments, inputs: NodeInputs
    ) -> None:
        self._inputs = inputs
        self._context = context
        self._blobs = blobs
        self._environments = environments
        self._packages = SyncedFolder(context.hooks.folder, {}, blobs)
        self._sent = Path(f"{context.workdir}{SENT_SUFFIX}")
        self._stamps: dict[str, list[int]] = {}
        self._prepared: Revision | None = None
        self._added_bytes = 0

    @cached_property
    def workdir(self) -> SyncedFolder | None:
        """The copy that this node keeps up to date. A pod unpacks it only as its agent starts."""
        context = self._context
        has_copy = context.plan["snapshot"] and not context.plan["command"]
        if has_copy and (context.is_head or not context.shares_files):
            return SyncedFolder(context.workdir, load(self._sent) or {}, self._blobs)
        return None

    def receive(self, revision: Revision, fetch: Fetch) -> Objections:
        """Fetches all that the revision needs, unless there is something against it."""
        needed = set()
        if self.workdir:
            fetch([revision["code"]])
            code = self._blobs.tree(revision["code"])
            if conflicts := self.workdir.conflicts(code):
                return {"conflicts": conflicts}
            needed = self.workdir.needed_blobs(code)
        if revision["environment"] != self._context.environment_id:
            fetch({*needed, *revision["pieces"]})
            return {}
        fetch(revision["added"])
        added = self._added_files(revision)
        if clashes := _clashes(added.keys() - self._packages.tree.keys()):
            return {"clashes": clashes}
        of_packages = self._packages.needed_blobs(added)
        if self._blobs.lacking(of_packages):  # each file is there twice until the update ends
            size = 2 * (revision["added_bytes"] - self._added_bytes)
            other_way = "`launcher update --restart`, which builds them in"
            require_room_in_temp(self._context, size, "the added packages", other_way)
        fetch(needed | of_packages)
        return {}

    def prepare(self, revision: Revision, fetch: Fetch) -> Objections:
        """Does all but make the change visible, unless there is something against it."""
        self._prepared = None
        if objections := self.receive(revision, fetch):
            return objections
        if revision["environment"] != self._context.environment_id:
            self._environments.stage(revision)
            return {}
        self._inputs.prepare(revision["inputs"])
        self._packages.prepare({**self._added_files(revision), **self._project_files(revision)})
        if self.workdir:
            self._stamps = self.workdir.prepare(self._blobs.tree(revision["code"]))
        self._prepared = revision
        return {}

    def is_prepared(self, revision: Revision) -> bool:
        return self._prepared == revision

    def commit(self) -> list[str]:
        """Returns the folders of the working copy in which something has changed."""
        revision = self._prepared
        self._prepared = None
        self._packages.commit()
        folders = self._commit_workdir()
        if revision:
            self._added_bytes = revision["added_bytes"]
            self._inputs.commit(revision["inputs"])  # a link may take the place of sent files
        return folders

    def _commit_workdir(self) -> list[str]:
        if not self.workdir:
            return []
        synced = Path(f"{self.workdir.folder}{SYNCED_SUFFIX}")
        if self._stamps:  # this comes first, so that the files never pass for results
            publish(synced, {**(load(synced) or {}), **self._stamps})
        before = self.workdir.tree
        self.workdir.commit()
        changed = changed_names(before, self.workdir.tree)
        if changed:
            publish(self._sent, self.workdir.tree)
        return sorted({os.path.dirname(name) for name in changed})

    def refresh(self, folders: Iterable[str]) -> None:
        """Lists folders that the head has changed, which makes NFS forget what was in them."""
        for folder in folders:
            with suppress(OSError):
                os.listdir(self._context.workdir / folder)

    def settle(self, revision: Revision) -> None:
        """Gives back the room of all that this revision, which the node has, does not need."""
        self._prepared = None
        self._packages.abandon()
        kept = {revision["code"], *revision["added"]}
        if self.workdir:
            self.workdir.abandon()
        if self._context.is_head:  # it serves the nodes that join later
            kept |= {*revision["pieces"], *blobs_in(self._packages.tree.values())}
            kept |= blobs_in(self.workdir.tree.values() if self.workdir else ())
        self._blobs.prune(kept)
        self._inputs.settle()
        self._environments.drop_others()

    def _added_files(self, revision: Revision) -> Tree:
        trees = map(self._blobs.tree, revision["added"])
        return {name: entry for tree in trees for name, entry in tree.items()}

    def _project_files(self, revision: Revision) -> Tree:
        workdir = self._context.plan["workdir"]
        tree = {}
        for name, data in projects.files_for(revision["projects"], workdir, sys.executable).items():
            tree[name] = file_entry(self._blobs.add([data]), name.startswith("bin/"))
            # Python would still list a package whose folder for metadata was left empty.
            tree.update({str(parent): FOLDER for parent in PurePath(name).parents if parent.name})
        return tree


def _clashes(names: Iterable[str]) -> list[str]:
    """A namespace package may lie in two places, unless it has libraries that seek each other."""
    by_top: dict[str, list[str]] = {}
    for name in names:
        by_top.setdefault(name.partition("/")[0], []).append(name)
    found = []
    for top, inside in by_top.items():
        is_module = top not in _DATA_FOLDERS and not top.endswith((".dist-info", ".libs", ".pth"))
        present = PathFinder.find_spec(top.partition(".")[0]) if is_module else None
        is_namespace = "." not in top and not any(".so" in name for name in inside)
        if present and (present.origin or not is_namespace or f"{top}/__init__.py" in inside):
            found.append(top)
    return sorted(found)
