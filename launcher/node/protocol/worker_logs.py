"""Merges the logs of Ray's worker processes on one node into one text."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

from .constants import MIB

# In a pod's node folder, the merged text. Elsewhere, Ray's own files are copied.
WORKER_OUTPUT = "worker-output"
PATTERN = "worker-*"
FILE_LIMIT = 4 * MIB  # of the copy of one log
LEFT_OUT = "some-worker-logs-were-left-out"  # a marker among the copies
_NAME = re.compile(r"worker-.*-([0-9]+)\.(out|err)")
# Ray begins every log with this line, even that of a worker that never prints.
_JOB_MARK = re.compile(rb"^:job_id:[0-9a-f]+\n", re.MULTILINE)


class Part(NamedTuple):
    path: Path
    offset: int
    length: int


class WorkerLogs:
    """Follows the workers' logs in a folder. A subclass may read them on another host."""

    def __init__(self, folder: Path, node: str) -> None:
        self.folder = folder
        self._node = node
        self._offsets: dict[Path, int] = {}
        self._last: Path | None = None
        self._is_mid_line = False

    def new_output(self) -> Iterator[bytes]:
        """Yields what has been added since the last call, with a heading for each log."""
        batch: list[Part] = []
        length = 0
        for part in self._new_parts():
            batch.append(part)
            length += part.length
            if length >= MIB:
                yield from self._merged(batch)
                batch = []
                length = 0
        if batch:
            yield from self._merged(batch)

    def sizes(self) -> dict[Path, int]:
        """The size of each file in the folder that matches PATTERN."""
        found = {}
        for path in self.folder.glob(PATTERN):
            with suppress(OSError):
                found[path] = path.stat().st_size
        return found

    def read(self, parts: list[Part]) -> list[bytes]:
        """The contents of each part. That of a file that has gone is empty."""
        return [_read_part(part) for part in parts]

    def _new_parts(self) -> Iterator[Part]:
        sizes = self.sizes()
        matches = {path: match for path in sizes if (match := _NAME.fullmatch(path.name))}
        # By process, and its errors after its output.
        for path in sorted(matches, key=lambda p: (int(matches[p][1]), p.suffix == ".err")):
            size = sizes[path]
            start = self._offsets.get(path, 0)
            if size < start:  # Ray has rotated it
                start = self._offsets[path] = 0
            for offset in range(start, size, MIB):
                yield Part(path, offset, min(MIB, size - offset))

    def _merged(self, parts: list[Part]) -> Iterator[bytes]:
        pieces = []
        contents = self.read(parts)
        for index, part in enumerate(parts):
            self._offsets[part.path] = part.offset + len(contents[index])
            text = _JOB_MARK.sub(b"", contents[index])
            if not text:
                continue
            if part.path != self._last:
                pieces.append(self._heading(part.path))
                self._last = part.path
            pieces.append(text)
            self._is_mid_line = not text.endswith(b"\n")
        if pieces:
            yield b"".join(pieces)

    def _heading(self, path: Path) -> bytes:
        pid = path.stem.rpartition("-")[2]
        heading = f"==> {self._node}, pid {pid}, std{path.suffix[1:]} <==\n"
        return (f"\n{heading}" if self._is_mid_line else heading).encode(errors="replace")


def _read_part(part: Part) -> bytes:
    try:
        with part.path.open("rb") as file:
            file.seek(part.offset)
            return file.read(part.length)
    except OSError:
        return b""
