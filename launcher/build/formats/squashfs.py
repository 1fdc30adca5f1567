"""Joins the squashfs file systems of single packages into one, without compressing anything again.

mksquashfs compresses each package's files into data blocks. Nothing in a block depends on where it
lies, so the blocks are cached, and only the tables that point into them are written for each image.
"""

from __future__ import annotations

import io
import os
import stat
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Literal, NamedTuple

import msgspec

from launcher.build.formats.tarball import (
    EPOCH,
    Entries,
    Folder,
    Link,
    Text,
    compressing,
    in_pages,
    normalized_mode,
    source_time,
)
from launcher.build.piece_cache import Entry, PieceCache
from launcher.util.pieces import Span
from launcher.util.units import MIB

# zstd is quicker, but Singularity and Apptainer before 1.4 call such an image corrupted.
COMPRESSION = ("-comp", "gzip", "-Xcompression-level", "4")
_PIECE = 16 * MIB
_BLOCK_LOG = 17
_TABLE_BLOCK = 8192
_STORED = 0x8000  # marks a block of a table that is not compressed
_NONE = 0xFFFFFFFF
_NO_TABLE = 0xFFFFFFFFFFFFFFFF
_GZIP = 1
_NO_XATTRS = 0x200
_GZIP_OPTIONS_SIZE = 10
_SUPERBLOCK = struct.Struct("<4s4I6H8Q")
_INODE = struct.Struct("<4H2I")  # type, mode, user, group, time and number
_FILE = struct.Struct("<4I")  # start, fragment, offset in the fragment, and size
_LARGE_FILE = struct.Struct("<3Q4I")  # start, size, holes, links, fragment, offset and xattrs
_FRAGMENT = struct.Struct("<Q2I")
_TYPES = {"folder": 1, "file": 2, "link": 3}
_EXTENDED = 7  # what the type of an inode with wider fields adds


class _Superblock(NamedTuple):
    magic: bytes
    inodes: int
    time: int
    block_size: int
    fragments: int
    compressor: int
    block_log: int
    flags: int
    ids: int
    major: int
    minor: int
    root: int
    size: int
    id_table: int
    xattr_table: int
    inode_table: int
    folder_table: int
    fragment_table: int
    export_table: int


class Node(msgspec.Struct, frozen=True, array_like=True):
    """A file, link or folder. A file's `start` and `fragment` count from its package's first."""

    kind: Literal["file", "link", "folder"]
    mode: int
    destination: str = ""
    size: int = 0
    start: int = 0
    blocks: tuple[int, ...] = ()  # the compressed size of each
    fragment: int = _NONE  # the block that its last bytes share with other files
    offset: int = 0
    time: int = EPOCH


class Layout(msgspec.Struct, frozen=True):
    """What lies where in one package's data blocks."""

    nodes: dict[str, Node]
    fragments: list[tuple[int, int]]  # the start and the compressed size of each

    @property
    def unpacked_size(self) -> int:
        return sum(in_pages(node.size) for node in self.nodes.values())


def compress(entries: Entries, mksquashfs: Path, cache: PieceCache) -> Entry[Layout]:
    """Compresses the files among `entries`, and returns their data blocks as pieces."""
    nodes = {name: _node_of(entry) for name, entry in entries.items()}
    files = [name for name, node in nodes.items() if node.kind == "file"]
    if not files:
        return Entry([], Layout(nodes, []))
    with cache.draft() as image:
        command: list[str | Path] = [mksquashfs, "-", image, "-tar", "-noappend", *COMPRESSION]
        command += ["-b", str(1 << _BLOCK_LOG), "-mem", "128M", "-no-sparse", "-no-xattrs"]
        with compressing([*command, "-quiet", "-no-progress", "-exit-on-error"], image) as tar:
            # A file's time is its number, by which its inode is recognised afterwards.
            for number, name in enumerate(files):
                with _opened(entries[name]) as file:
                    tar.add_stream(str(number), file, nodes[name].size, 0o644, mtime=number)
        with image.open("rb") as file:
            header = _Superblock(*_SUPERBLOCK.unpack(file.read(_SUPERBLOCK.size)))
            first = _SUPERBLOCK.size + _GZIP_OPTIONS_SIZE
            for number, place in _read_files(file, header, first):
                name = files[number]
                time = _time_of(name, entries[name])
                nodes[name] = msgspec.structs.replace(place, mode=nodes[name].mode, time=time)
            fragments = [(start - first, size) for start, size in _read_fragments(file, header)]
        starts = range(first, header.inode_table, _PIECE)
        spans = [Span(image, at, min(_PIECE, header.inode_table - at)) for at in starts]
        return Entry([cache.add_span(span) for span in spans], Layout(nodes, fragments))


def join(packages: Sequence[Entry[Layout]]) -> tuple[bytes, int, bytes]:
    """Returns what makes one file system of the packages' pieces.

    The superblock goes before them. A number of zeros, and then the tables, go after them. If two
    packages have the same path, the later one's counts.

    Every size in the superblock is rounded up, so that a small change seldom alters it. The hash of
    a new image can then begin before the image is known; see joining.py.
    """
    nodes = {"": Node("folder", 0o755)}
    fragments: list[bytes] = []
    position = _SUPERBLOCK.size
    for package in packages:
        for name, node in package.facts.nodes.items():
            fragment = _NONE if node.fragment == _NONE else node.fragment + len(fragments)
            start = position + node.start
            nodes[name] = msgspec.structs.replace(node, start=start, fragment=fragment)
        for start, size in package.facts.fragments:
            fragments.append(_FRAGMENT.pack(position + start, size, 0))
        position += sum(piece.size for piece in package.pieces)

    zeros = _rounded_up(position, significant_bits=8) - position
    position += zeros
    fragments += [bytes(_FRAGMENT.size)] * (_rounded_up(len(fragments)) - len(fragments))
    tree = _TreeWriter(nodes)
    tables = bytearray(_as_table(tree.inodes))
    folder_table = position + len(tables)
    tables += _as_table(tree.listings.ljust(_rounded_up(len(tree.listings)), b"\0"))
    indexes = []
    for table in (b"".join(fragments), struct.pack("<I", 0)):  # the one id is root's
        first = position + len(tables)
        tables += _as_table(table)
        indexes.append(position + len(tables))
        for offset in range(0, len(table), _TABLE_BLOCK):
            tables += struct.pack("<Q", first + _block_of(offset))
    size = position + len(tables)
    header = _Superblock(
        magic=b"hsqs",
        inodes=_rounded_up(len(nodes)),
        time=EPOCH,
        block_size=1 << _BLOCK_LOG,
        fragments=len(fragments),
        compressor=_GZIP,
        block_log=_BLOCK_LOG,
        flags=_NO_XATTRS,
        ids=1,
        major=4,
        minor=0,
        root=_block_of(tree.root) << 16 | tree.root % _TABLE_BLOCK,
        size=size,
        id_table=indexes[1],
        xattr_table=_NO_TABLE,
        inode_table=position,
        folder_table=folder_table,
        fragment_table=indexes[0],
        export_table=_NO_TABLE,
    )
    return _SUPERBLOCK.pack(*header), zeros, bytes(tables) + bytes(in_pages(size) - size)


def _rounded_up(number: int, significant_bits: int = 5) -> int:
    step = 1 << max(number.bit_length() - significant_bits, 0)
    return number + -number % step


class _TreeWriter:
    """Writes the table of inodes and the table of folder listings, children before parents."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        for name in list(nodes):
            while (name := name.rpartition("/")[0]) not in nodes:
                nodes[name] = Node("folder", 0o755)
        self._nodes = nodes
        self._numbers = {name: number for number, name in enumerate(sorted(nodes), 1)}
        self._children = defaultdict(list)
        for name in filter(None, nodes):
            self._children[name.rpartition("/")[0]].append(name)
        self.inodes = bytearray()
        self.listings = bytearray()
        self.root = self._write("", _rounded_up(len(nodes)) + 1)

    def _write(self, name: str, parent: int) -> int:
        """Writes an inode and all below it, and returns its offset in the table."""
        node = self._nodes[name]
        kind = _TYPES[node.kind]
        if node.kind == "folder":
            kind += _EXTENDED
            body = self._write_folder(name, parent)
        elif node.kind == "link":
            destination = os.fsencode(node.destination)
            body = struct.pack("<2I", 1, len(destination)) + destination
        else:
            kind += _EXTENDED
            body = _LARGE_FILE.pack(node.start, node.size, 0, 1, node.fragment, node.offset, _NONE)
            body += struct.pack(f"<{len(node.blocks)}I", *node.blocks)
        if not name:  # the superblock has the root's offset
            self.inodes = self.inodes.ljust(_rounded_up(len(self.inodes)), b"\0")
        offset = len(self.inodes)
        self.inodes += _INODE.pack(kind, node.mode, 0, 0, node.time, self._numbers[name]) + body
        return offset

    def _write_folder(self, name: str, parent: int) -> bytes:
        children = sorted(self._children[name], key=os.fsencode)
        offsets = {child: self._write(child, self._numbers[name]) for child in children}
        start = len(self.listings)
        for run in self._runs(offsets):
            base = self._numbers[run[0]]
            self.listings += struct.pack("<3I", len(run) - 1, _block_of(offsets[run[0]]), base)
            for child in run:
                last_part = os.fsencode(child.rpartition("/")[2])
                kind = _TYPES[self._nodes[child].kind]
                place = (offsets[child] % _TABLE_BLOCK, self._numbers[child] - base)
                self.listings += struct.pack("<Hh2H", *place, kind, len(last_part) - 1) + last_part
        links = 2 + sum(self._nodes[child].kind == "folder" for child in children)
        size = len(self.listings) - start + 3  # the format counts `.` and `..`
        place = (_block_of(start), parent)
        return struct.pack("<4I2HI", links, size, *place, 0, start % _TABLE_BLOCK, _NONE)

    def _runs(self, offsets: dict[str, int]) -> list[list[str]]:
        """Divides a folder's entries into the runs that can share one header."""
        runs: list[list[str]] = []
        for child, offset in offsets.items():
            first = runs[-1][0] if runs else None
            if (
                first is None
                or len(runs[-1]) == 256
                or _block_of(offset) != _block_of(offsets[first])
                or abs(self._numbers[child] - self._numbers[first]) > 0x7FFF
            ):
                runs.append([])
            runs[-1].append(child)
        return runs


def _node_of(entry: Path | Text | Link | Folder) -> Node:
    if isinstance(entry, Text):
        return Node("file", entry.mode, size=len(entry.text.encode()))
    if isinstance(entry, Link):
        return Node("link", 0o777, entry.destination)
    if isinstance(entry, Folder):
        return Node("folder", entry.mode)
    status = entry.lstat()
    if stat.S_ISLNK(status.st_mode):
        return Node("link", 0o777, os.readlink(entry))
    if stat.S_ISDIR(status.st_mode):
        return Node("folder", 0o755)
    return Node("file", normalized_mode(status.st_mode), size=status.st_size)


def _time_of(name: str, entry: Path | Text | Link | Folder) -> int:
    if not name.endswith(".py"):
        return EPOCH
    with _opened(entry) as file:
        return source_time(file.read())


def _opened(entry: Path | Text | Link | Folder) -> IO[bytes]:
    if isinstance(entry, Text):
        return io.BytesIO(entry.text.encode())
    assert isinstance(entry, Path)
    return entry.open("rb")


def _read_files(file: IO[bytes], header: _Superblock, first: int) -> Iterator[tuple[int, Node]]:
    """Yields the time and the place of each file, in a file system with no subfolder or link."""
    file.seek(header.inode_table)
    blocks = []
    while file.tell() < header.folder_table:
        blocks.append(_read_table_block(file))
    table = io.BytesIO(b"".join(blocks))
    for _ in range(header.inodes - 1):  # the root comes last
        kind, *_, time, _ = _INODE.unpack(table.read(_INODE.size))
        if kind == _TYPES["file"]:
            start, fragment, offset, size = _FILE.unpack(table.read(_FILE.size))
        else:
            assert kind == _TYPES["file"] + _EXTENDED
            start, size, _, _, fragment, offset, _ = _LARGE_FILE.unpack(
                table.read(_LARGE_FILE.size)
            )
        count, rest = divmod(size, header.block_size)
        if rest and fragment == _NONE:
            count += 1
        sizes = struct.unpack(f"<{count}I", table.read(4 * count))
        yield (
            time,
            Node("file", 0, "", size, start - first if count else 0, sizes, fragment, offset),
        )


def _read_fragments(file: IO[bytes], header: _Superblock) -> list[tuple[int, int]]:
    if not header.fragments:
        return []
    file.seek(header.fragment_table)
    file.seek(struct.unpack("<Q", file.read(8))[0])
    table = b""
    while len(table) < header.fragments * _FRAGMENT.size:
        table += _read_table_block(file)
    return [(start, size) for start, size, _ in _FRAGMENT.iter_unpack(table)]


def _read_table_block(file: IO[bytes]) -> bytes:
    (size,) = struct.unpack("<H", file.read(2))
    data = file.read(size & ~_STORED)
    return data if size & _STORED else zlib.decompress(data)


def _as_table(data: bytes | bytearray) -> bytes:
    """Cuts a table into blocks. They stay uncompressed, as this Python's zlib is not locked."""
    blocks = (data[start : start + _TABLE_BLOCK] for start in range(0, len(data), _TABLE_BLOCK))
    return b"".join(struct.pack("<H", len(block) | _STORED) + block for block in blocks)


def _block_of(offset: int) -> int:
    """Returns where the block that holds a table's byte begins, counting the blocks' headers."""
    return offset // _TABLE_BLOCK * (_TABLE_BLOCK + 2)
