"""Copies files from a site. One that is being written is delivered whole, or not at all."""

from __future__ import annotations

import io
import os
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from launcher.hosts import Shell
from launcher.util.files import partial_path
from launcher.util.hashing import CHUNK, sha256_of
from launcher.util.progress import Advance
from launcher.util.units import MIB

_FILES_PER_BATCH = 500
_BYTES_PER_BATCH = 64 * MIB
_PAUSES = (0, 0, 0.1, 0.5, 2)  # before each reading of a file that keeps changing
# Times are as coarse as a second, and the storage's clock may differ from the login node's.
_RECENT_SECONDS = 120
# Opening a file makes NFS refresh what it knows of it.
_STAMPS = """printf '%(%s)T\\0' -1
while IFS= read -rd '' file; do { : <"$file"; } 2>/dev/null && printf '%s\\0' "$file"; done |
  xargs -r0 stat -L --printf '%Z %.9Z,%s,%i %n\\0' --"""
# Exit code 1 says that a file changed as it was read, which the stamps tell more exactly.
_ARCHIVE = "tar -cPh --hard-dereference --ignore-failed-read --null -T - || [ $? = 1 ]"


@dataclass(frozen=True)
class Download:
    source: Path
    size: int
    target: Path
    modified: float = 0


class _Stamp(NamedTuple):
    version: str  # the time of its last change, its size and its inode
    is_recent: bool


def download(shell: Shell, files: Sequence[Download], advance: Advance) -> dict[Download, str]:
    """Downloads the files, and returns what kept each of the others from arriving."""
    failures: dict[Download, str] = {}
    for pause in _PAUSES:
        if not files:
            break
        time.sleep(pause)
        changed = []
        for batch in _batches(files):
            unreadable, torn = _download_once(shell, batch, advance)
            failures |= dict.fromkeys(unreadable, "was gone or unreadable")
            changed += torn
        files = changed
    return failures | dict.fromkeys(files, "kept changing while it was read")


def differing(shell: Shell, files: Sequence[Download]) -> list[Download]:
    """Returns the files whose local copies differ. It compares hashes, to avoid a download."""
    same = set()
    for batch in _batches([f for f in files if f.target.is_file() and _size_of(f) == f.size]):
        lines = shell.shell("xargs -0 sha256sum --", data=_names_of(batch)).stdout.split(b"\n")[:-1]
        if len(lines) != len(batch):  # a file has been deleted since it was listed
            continue
        for file, line in zip(batch, lines, strict=True):
            if sha256_of(file.target) == line.lstrip(b"\\")[:64].decode():
                same.add(file)
    return [file for file in files if file not in same]


def _download_once(
    shell: Shell, files: Sequence[Download], advance: Advance
) -> tuple[list[Download], list[Download]]:
    """Returns the files that could not be read, and those that changed meanwhile."""
    before = _stamps(shell, files)
    readable = [file for file in files if file.source in before]
    with ExitStack() as stack:
        drafts = {}
        for file in readable:
            file.target.parent.mkdir(parents=True, exist_ok=True)
            drafts[file] = replace(file, target=stack.enter_context(partial_path(file.target)))
        pending = list(drafts.values())
        shell.retry(partial(_unpack, shell, pending, advance))
        after = _stamps(shell, readable)
        steady = {path for path in after if after[path].version == before[path].version}
        unchanged = {
            file: replace(draft, size=_size_of(draft))
            for file, draft in drafts.items()
            if file.source in steady and draft not in pending
        }
        # Two changes in quick succession can leave the same stamp.
        doubtful = [draft for draft in unchanged.values() if before[draft.source].is_recent]
        torn = differing(shell, doubtful)
        whole = {file for file, draft in unchanged.items() if draft not in torn}
        for file in whole:
            drafts[file].target.replace(file.target)
    unreadable = [file for file in files if file not in drafts]
    return unreadable, [file for file in readable if file not in whole]


def _stamps(shell: Shell, files: Sequence[Download]) -> dict[Path, _Stamp]:
    now, *lines, _ = os.fsdecode(shell.shell(_STAMPS, data=_names_of(files)).stdout).split("\0")
    fields = (line.split(" ", 2) for line in lines)
    return {
        Path(name): _Stamp(version, int(changed) > int(now) - _RECENT_SECONDS)
        for changed, version, name in fields
    }


def _unpack(shell: Shell, pending: list[Download], advance: Advance) -> None:
    """Downloads `pending` and removes each finished file from it, so that a retry skips those."""
    if not pending:
        return
    stream = io.BufferedReader(_ChunkReader(shell.stream(_ARCHIVE, data=_names_of(pending))), CHUNK)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as tar:
        for member in tar:
            wanted = next((file for file in pending if str(file.source) == member.name), None)
            contents = tar.extractfile(member) if member.isfile() else None
            if not (wanted and contents):
                continue
            mode = 0o666 | member.mode & 0o111
            with open(wanted.target, "wb", opener=partial(os.open, mode=mode)) as file:
                while chunk := contents.read(CHUNK):
                    advance(file.write(chunk))
            os.utime(wanted.target, (member.mtime, member.mtime))
            pending.remove(wanted)
    stream.read()


def _size_of(file: Download) -> int:
    return file.target.stat().st_size


def _names_of(files: Sequence[Download]) -> bytes:
    return b"".join(bytes(file.source) + b"\0" for file in files)


def _batches(files: Sequence[Download]) -> Iterator[list[Download]]:
    """A batch is kept only once all of it has arrived, so a large file ends one."""
    batch: list[Download] = []
    size = 0
    for file in files:
        batch.append(file)
        size += file.size
        if len(batch) == _FILES_PER_BATCH or size > _BYTES_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class _ChunkReader(io.RawIOBase):
    """Presents an iterator of byte chunks as a readable file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count
