"""Reads an input's files, and turns the small ones into the members of a tar."""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator

from launcher.inputs.scanning import Entry, InputFiles, changed_meanwhile, unreadable
from launcher.node.protocol.inputs import SLICE
from launcher.node.protocol.trees import FOLDER, file_entry, stamp_of

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_LONGEST_PLAIN_NAME = 100
# What follows the checksum in the header of any regular file.
_HEADER_END = tarfile.TarInfo().tobuf(tarfile.GNU_FORMAT)[156:]
_SUM_OF_HEADER_END = sum(b" " * 8 + _HEADER_END)


def member_for(files: InputFiles, entry: Entry) -> tuple[str, list[bytes]]:
    """Returns what the entry is, as in a `Tree`, and its bytes in a tar. Nobody may write to it."""
    name, mode, size = entry[:3]
    if stat.S_ISREG(mode):
        data = read(files, entry, 0, size)
        is_program = is_executable(entry)
        header = _file_header(name, 0o555 if is_program else 0o444, size)
        contents = file_entry(hashlib.sha256(data).hexdigest(), is_program)
        return contents, [header, data, bytes(-size % tarfile.BLOCKSIZE)]
    if stat.S_ISDIR(mode):
        return FOLDER, [_header(name, tarfile.DIRTYPE, 0o755)]
    target = files.link_target(name)
    return f"link {target}", [_header(name, tarfile.SYMTYPE, 0o777, target=target)]


def slices_of(files: InputFiles, entry: Entry) -> Iterator[bytes]:
    for start in range(0, entry.size, SLICE):
        yield read(files, entry, start, min(SLICE, entry.size - start))


def read(files: InputFiles, entry: Entry, start: int, size: int) -> bytes:
    """Raises ConfigError unless the file is still as the entry says."""
    path = files.path_of(entry.name)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
        try:
            data = os.pread(descriptor, size, start)
            stamp = stamp_of(os.fstat(descriptor))
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(path, error) from None
    if stamp != entry.stamp or (size and not data):
        raise changed_meanwhile(path)
    if len(data) < size:  # a network file system may give less at a time
        return data + read(files, entry, start + len(data), size - len(data))
    return data


def is_executable(entry: Entry) -> bool:
    return bool(entry.mode & stat.S_IXUSR)


def _file_header(name: str, mode: int, size: int) -> bytes:
    """Gives the same bytes as `_header`, which would take longer than all else for a small file."""
    encoded = name.encode(errors="surrogateescape")
    if len(encoded) > _LONGEST_PLAIN_NAME:
        return _header(name, tarfile.REGTYPE, mode, size)
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, 0, 0, size, 0)
    checksum = sum(encoded) + sum(numbers) + _SUM_OF_HEADER_END
    padded = encoded.ljust(_LONGEST_PLAIN_NAME, b"\0")
    return b"%b%b%06o\0 %b" % (padded, numbers, checksum, _HEADER_END)


def _header(name: str, kind: bytes, mode: int, size: int = 0, target: str = "") -> bytes:
    member = tarfile.TarInfo(name)
    member.type = kind
    member.mode = mode
    member.size = size
    member.linkname = target
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8")
