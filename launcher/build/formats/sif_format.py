"""Reads and writes the header and the descriptor table of a SIF file.

Apptainer's own writer adds the time and a random id, so its output is not reproducible.
"""

from __future__ import annotations

import struct
import uuid
from pathlib import Path
from typing import NamedTuple

from launcher.build.formats.tarball import EPOCH
from launcher.config.platform import TARGET
from launcher.errors import ArtifactError

MAGIC = b"SIF_MAGIC\0"
MAGIC_AT = 32
# The kinds of object that launcher writes.
PARTITION = 0x4004
JSON = 0x4006
FIRST_OBJECT = 32768  # its offset in the file
_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?III7q128s384s")
_TABLE_AT = 4096
_SLOTS = 48
_FIRST_GROUP = 0xF0000001
_SQUASHFS_ROOT = struct.pack("<ii3s", 1, 2, TARGET.sif_architecture)


class SifObject(NamedTuple):
    kind: int
    name: str
    offset: int
    size: int


def front_matter(objects: list[SifObject], identity: uuid.UUID) -> bytes:
    """Returns the header and the descriptor table, padded up to the first object."""
    data_at = _TABLE_AT + _SLOTS * _DESCRIPTOR.size
    end = data_at
    table = b""
    for number, (kind, name, offset, size) in enumerate(objects, 1):
        table += _DESCRIPTOR.pack(
            kind,
            True,  # the slot is in use
            number,
            _FIRST_GROUP,
            0,  # no linked object
            offset,
            size,
            offset + size - end,  # the size with its padding
            EPOCH,  # created
            EPOCH,  # modified
            0,  # user id
            0,  # group id
            name.encode(),
            _SQUASHFS_ROOT if kind == PARTITION else b"",
        )
        end = offset + size
    header = _HEADER.pack(
        b"#!/usr/bin/env run-singularity\n",
        MAGIC,
        b"01",  # the format's version
        TARGET.sif_architecture,
        identity.bytes,
        EPOCH,  # created
        EPOCH,  # modified
        _SLOTS - len(objects),  # free slots
        _SLOTS,
        _TABLE_AT,
        data_at - _TABLE_AT,  # the table's size
        data_at,
        end - data_at,  # the data's size
    )
    return (header.ljust(_TABLE_AT, b"\0") + table).ljust(FIRST_OBJECT, b"\0")


def is_sif(start: bytes) -> bool:
    return start[MAGIC_AT:].startswith(MAGIC)


def read_objects(path: Path) -> list[SifObject]:
    with path.open("rb") as file:
        return parse_objects(path, file.read(1 << 20), path.stat().st_size)


def parse_objects(path: Path, start: bytes, size: int) -> list[SifObject]:
    """Lists a SIF's objects, given the first bytes of the file and its total size.

    Raises ArtifactError if the file is truncated, or is for another architecture.
    """
    cut_off = ArtifactError(f"{path} is cut off or damaged", hint="copy or build it again")
    try:
        header = _HEADER.unpack_from(start)
        slots, table_at = header[8:10]
        offsets = range(table_at, table_at + slots * _DESCRIPTOR.size, _DESCRIPTOR.size)
        rows = [_DESCRIPTOR.unpack_from(start, offset) for offset in offsets]
    except (struct.error, ValueError):
        raise cut_off from None
    architecture = header[3]
    if architecture != TARGET.sif_architecture:
        raise ArtifactError(
            f"{path} is not an image for {TARGET.shown}",
            hint=f"build it for {TARGET.oci_architecture}",
        )
    objects = []
    for kind, in_use, _, _, _, offset, length, *_, name, _ in rows:
        if in_use:
            label = name.rstrip(b"\0").decode(errors="replace")
            objects.append(SifObject(kind, label, offset, length))
    if not objects or max(item.offset + item.size for item in objects) > size:
        raise cut_off
    return objects
