"""The file system that an image's layers add up to.

It is a tree in memory that says where each file's contents are. Nothing is unpacked, so no layer
can write to this machine, and no owner or device needs root.
"""

from __future__ import annotations

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from launcher.build.foreign.layer import read_layer
from launcher.build.formats.tarball import EPOCH, Entries, Folder, Link, Tarball, Text
from launcher.errors import ArtifactError
from launcher.oci.image import PulledImage
from launcher.util.progress import Advance, step

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MOST_LINKS = 40  # in one path, as in Linux
_LONGEST_PATH = 4096
# Returns what is worth keeping of a file's contents, given its path and a way to open it.
Excerpt = Callable[[str, Callable[[], IO[bytes] | None]], str]


@dataclass(slots=True, eq=False)
class Node:
    """A file, folder or symbolic link. Hard links to a file share its node."""

    kind: Literal["file", "folder", "link", "device"]
    mode: int = 0o755
    mtime: int = EPOCH
    uid: int = 0
    gid: int = 0
    size: int = 0
    text: str = ""  # a link's destination, or the excerpt of a file
    layer: int = -1
    position: int = -1  # in that layer
    own: Path | Text | None = None  # the contents of a file that launcher adds
    children: dict[str, Node] | None = None


class FileSystem:
    def __init__(self, image: PulledImage, excerpt: Excerpt) -> None:
        """Reads every layer. Raises ArtifactError if one is damaged."""
        self.image = image
        self._root = _folder()
        self._excerpt = excerpt
        layers = image.manifest.layers
        with step(f"Reading {image.name}", sum(layer.size for layer in layers)) as advance:
            for number, layer in enumerate(layers):
                self._apply_layer(number)
                advance(layer.size)

    def real_path(self, path: str) -> str:
        """Resolves symbolic links within the image. The path need not exist."""
        waiting = path.split("/")[::-1]
        names: list[str] = []
        nodes: list[Node | None] = [self._root]
        links = 0
        while waiting:
            name = waiting.pop()
            if name in ("", "."):
                continue
            if name == "..":
                del names[-1:]
                del nodes[len(names) + 1 :]
                continue
            node = _child(nodes[-1], name)
            if node and node.kind == "link" and links < _MOST_LINKS:
                links += 1
                waiting += node.text.split("/")[::-1]
                if node.text.startswith("/"):
                    names.clear()
                    del nodes[1:]
            else:
                names.append(name)
                nodes.append(node)
        return "/" + "/".join(names)

    def find(self, path: str) -> Node | None:
        """Returns what a path leads to, or None."""
        return self._at(self.real_path(path))

    def names_in(self, path: str) -> list[str]:
        folder = self.find(path)
        return sorted(folder.children or ()) if folder else []

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Yields every path without its first slash, a folder before what is in it."""
        waiting = [("", self._root)]
        while waiting:
            path, node = waiting.pop()
            if path:
                yield path[1:], node
            children = sorted((node.children or {}).items(), reverse=True)
            waiting += [(f"{path}/{name}", child) for name, child in children]

    def add(self, entries: Entries) -> None:
        """Adds launcher's own files, as a further layer would."""
        for name, entry in entries.items():
            if isinstance(entry, Path) and entry.is_symlink():
                node = Node("link", text=str(entry.readlink()))
            elif isinstance(entry, Link):
                node = Node("link", text=entry.destination)
            elif isinstance(entry, Folder):
                node = _folder(entry.mode)
            elif isinstance(entry, Text):
                node = Node("file", own=entry)
            else:
                node = _folder() if entry.is_dir() else Node("file", own=entry)
                node.size = entry.stat().st_size
            self._put(f"/{name}", node)

    @property
    def size(self) -> int:
        return sum(node.size for _, node in self.walk() if node.kind == "file")

    def write_to(self, tar: Tarball, advance: Advance) -> None:
        """Writes the tree so that any user can read it, and without its devices.

        Files keep their times, because Python's bytecode is only valid with its source's.
        """
        by_layer: dict[int, dict[int, tuple[Node, list[str]]]] = defaultdict(dict)
        for path, node in self.walk():
            if node.kind == "folder":
                tar.add_folder(path, node.mode & 0o1777 | 0o755)
            elif node.kind == "link":
                tar.add_link(path, node.text)
            elif isinstance(node.own, Text):
                tar.add_file(path, node.own.text.encode(), node.own.mode)
            elif node.own:
                tar.add(node.own, path)
                advance(node.size)
            elif node.kind == "file":
                by_layer[node.layer].setdefault(node.position, (node, []))[1].append(path)
        for number in sorted(by_layer):
            self._copy_files(number, by_layer.pop(number), tar, advance)

    def _copy_files(
        self,
        number: int,
        wanted: dict[int, tuple[Node, list[str]]],
        tar: Tarball,
        advance: Advance,
    ) -> None:
        def copy(position: int, member: tarfile.TarInfo, layer: tarfile.TarFile) -> None:
            if position not in wanted:
                return
            node, (first, *others) = wanted[position]
            contents = layer.extractfile(member)
            assert contents
            mode = 0o755 if node.mode & 0o111 else 0o644
            tar.add_stream(first, contents, node.size, mode, node.mtime)
            for other in others:
                tar.add_hard_link(other, first)
            advance(node.size * (1 + len(others)))

        read_layer(self.image, number, copy)

    def _apply_layer(self, number: int) -> None:
        """Whiteouts hide only what lower layers have, so a layer's own files are added last."""
        added: list[tuple[str, Node | str]] = []  # a text is the target of a hard link

        def note(position: int, member: tarfile.TarInfo, layer: tarfile.TarFile) -> None:
            path = self._inside(member.name, number)
            folder, name = posixpath.split(path)
            if name.startswith(_WHITEOUT):
                self._hide(folder, name)
            elif member.islnk():
                added.append((path, self._inside(member.linkname, number)))
            elif name:
                node = _node_of(member, number, position)
                if node.kind == "file":
                    node.text = self._excerpt(path, lambda: layer.extractfile(member))
                added.append((path, node))

        read_layer(self.image, number, note)
        for path, node in added:
            self._put(path, self._linked(path, node) if isinstance(node, str) else node)

    def _inside(self, name: str, number: int) -> str:
        """Returns a member's name as an absolute path in the image."""
        path = posixpath.normpath(name.lstrip("/") or ".")
        if path.partition("/")[0] == ".." or len(path) > _LONGEST_PATH:
            raise ArtifactError(
                f"layer {number + 1} of {self.image.name} names a path outside the image",
                detail=f"{name!r:.200}",
            )
        return posixpath.normpath(f"/{path}")

    def _linked(self, path: str, target: str) -> Node:
        folder, name = posixpath.split(target)
        node = _child(self.find(folder), name)
        if not node or node.kind == "folder":
            detail = f"{path!r} is a hard link to {target!r}, which is not a file in it"
            raise ArtifactError(f"{self.image.name} is damaged", detail=detail)
        return node

    def _hide(self, folder: str, whiteout: str) -> None:
        # No link is followed: a layer that replaces a link by a folder marks that as opaque.
        parent = self._at(folder)
        if not parent or not parent.children:
            return
        if whiteout == _OPAQUE:
            parent.children.clear()
        else:
            parent.children.pop(whiteout.removeprefix(_WHITEOUT), None)

    def _put(self, path: str, node: Node) -> None:
        folder, name = posixpath.split(path)
        siblings = self._root.children
        for part in filter(None, self.real_path(folder).split("/")):
            assert siblings is not None
            if part not in siblings or siblings[part].kind != "folder":
                siblings[part] = _folder()
            siblings = siblings[part].children
        assert siblings is not None
        before = siblings.get(name)
        if before and before.kind == node.kind == "folder":
            node.children = before.children
        siblings[name] = node

    def _at(self, path: str) -> Node | None:
        """Looks a path up without following any link."""
        node: Node | None = self._root
        for name in filter(None, path.split("/")):
            node = _child(node, name)
        return node


def _folder(mode: int = 0o755) -> Node:
    return Node("folder", mode, children={})


def _child(folder: Node | None, name: str) -> Node | None:
    return folder.children.get(name) if folder and folder.children else None


def _node_of(member: tarfile.TarInfo, layer: int, position: int) -> Node:
    mtime = min(max(int(member.mtime), 0), 0xFFFFFFFF)  # the range that squashfs has
    node = Node("device", member.mode, mtime, member.uid, member.gid, member.size)
    if member.isdir():
        node.kind = "folder"
        node.children = {}
    elif member.issym():
        node.kind = "link"
        node.text = member.linkname
    elif member.isreg():
        node.kind = "file"
        node.layer = layer
        node.position = position
    return node
