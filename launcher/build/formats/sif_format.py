"""The SIF container's header and table. Apptainer's own writer adds the time and a random id."""

from __future__ import annotations

import struct
import uuid
from pathlib import Path
from typing import NamedTuple

from launcher.build.formats.tarball import EPOCH
from launcher.config.platform import TARGET
from launcher.errors import ArtifactError

MAGIC, MAGIC_AT = b"SIF_MAGIC\0", 32
PARTITION, JSON = 0x4004, 0x4006
FIRST_OBJECT = 32768
_HEADER = struct.Struct("<32s10s3s3s16s8q")
_DESCRIPTOR = struct.Struct("<i?III7q128s384s")
_TABLE_AT, _SLOTS, _FIRST_GROUP = 4096, 48, 0xF0000001
_SQUASHFS_ROOT = struct.pack("<ii3s", 1, 2, TARGET.sif_architecture)


class SifObject(NamedTuple):
    kind: int
    name: str
    offset: int
    size: int


def front_matter(objects: list[SifObject], identity: uuid.UUID) -> bytes:
    """All that comes before the first object."""
    end = data_at = _TABLE_AT + _SLOTS * _DESCRIPTOR.size
    table = b""
    for number, (kind, name, offset, size) in enumerate(objects, 1):
        place = (offset, size, offset + size - end)
        extra = _SQUASHFS_ROOT if kind == PARTITION else b""
        table += _DESCRIPTOR.pack(
            kind, True, number, _FIRST_GROUP, 0, *place, EPOCH, EPOCH, 0, 0, name.encode(), extra
        )
        end = offset + size
    header = _HEADER.pack(
        *(
            b"#!/usr/bin/env run-singularity\n",
            MAGIC,
            b"01",
            TARGET.sif_architecture,
            identity.bytes,
            EPOCH,
            EPOCH,
        ),
        *(_SLOTS - len(objects), _SLOTS, _TABLE_AT, data_at - _TABLE_AT, data_at, end - data_at),
    )
    return (header.ljust(_TABLE_AT, b"\0") + table).ljust(FIRST_OBJECT, b"\0")


def is_sif(start: bytes) -> bool:
    return start[MAGIC_AT:].startswith(MAGIC)


def read_objects(path: Path) -> list[SifObject]:
    with path.open("rb") as file:
        return parse_objects(path, file.read(1 << 20), path.stat().st_size)


def parse_objects(path: Path, start: bytes, size: int) -> list[SifObject]:
    cut_off = ArtifactError(f"{path} is cut off or damaged", hint="copy or build it again")
    try:
        header = _HEADER.unpack_from(start)
        slots, table_at = header[8:10]
        places = range(table_at, table_at + slots * _DESCRIPTOR.size, _DESCRIPTOR.size)
        rows = [_DESCRIPTOR.unpack_from(start, place) for place in places]
    except (struct.error, ValueError):
        raise cut_off from None
    if header[3] != TARGET.sif_architecture:
        raise ArtifactError(
            f"{path} is not an image for {TARGET.shown}",
            hint=f"build it for {TARGET.oci_architecture}",
        )
    objects = [
        SifObject(row[0], row[12].rstrip(b"\0").decode(errors="replace"), row[5], row[6])
        for row in rows
        if row[1]
    ]
    if not objects or max(item.offset + item.size for item in objects) > size:
        raise cut_off
    return objects
