"""Copies an input to a node's own disk, and verifies each piece on the way."""

from __future__ import annotations

import json
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Callable, Iterator

from ..protocol.blobs import receive_blob
from ..protocol.errors import NodeError
from ..protocol.inputs import SLICE, Input, Part, StoredInput, large_file_hash, tar_options
from ..protocol.trees import hash_of
from ..protocol.wire import Link

_MOST_THREADS = 8
_SEND_AGAIN = "try: `launcher up`, `rerun` or `update` again, which sends what is missing"


class PieceSource:
    """Reads from the folder `root`, in which the inputs and their pieces are."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, file: Path) -> Iterator[bytes]:
        """Yields a file's contents in chunks of `SLICE` bytes. Raises OSError."""
        with file.open("rb") as opened:
            yield from iter(partial(opened.read, SLICE), b"")


class PiecesOfHead(PieceSource):
    """For a node that does not see that folder."""

    def __init__(self, root: Path, connect: Callable[[], Link]) -> None:
        super().__init__(root)
        self._connect = connect

    def read(self, file: Path) -> Iterator[bytes]:
        with closing(self._connect()) as head:
            head.send_message(do="input-files")
            head.send_message(wanted=[str(file)])
            buffer = bytearray()
            for chunk in receive_blob(head):
                buffer += chunk
                if len(buffer) >= SLICE:
                    yield bytes(buffer[:SLICE])
                    del buffer[:SLICE]
            if buffer:
                yield bytes(buffer)


def copy_input(item: Input, source: PieceSource, files: Path) -> None:
    """Fills the new folder `files`, and makes it read-only. Raises NodeError or OSError."""
    files.mkdir(parents=True)
    if item["path"]:
        _copy_from_site(Path(item["path"]), files)
        return
    try:
        listing = b"".join(source.read(StoredInput(source.root, item["sha256"]).parts))
        parts: list[Part] = json.loads(listing)
    except (FileNotFoundError, ValueError):
        raise lost_input(item, "the list of its pieces is gone") from None

    def copy(part: Part) -> None:
        piece = source.root / "pieces" / part["piece"]
        try:
            (_copy_large if part["file"] else _unpack)(part, source.read(piece), files)
        except (FileNotFoundError, _DamagedError):
            with suppress(OSError):
                os.utime(piece)  # so that the next client looks into it
            raise lost_input(item, f"its piece {piece} is missing or damaged") from None

    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)) + 1)) as pool:
        list(pool.map(copy, parts))
    _run("find", files, "-type", "d", "-exec", "chmod", "a-w", "{}", "+")


def lost_input(item: Input, why: str) -> NodeError:
    return NodeError(f"the input {item['name']} is not as it was sent: {why}\n{_SEND_AGAIN}")


def latest_change(top: Path) -> tuple[int, str]:
    """Returns the newest time at or under `top`, with its path. A folder's shows a deletion."""
    latest = (top.stat().st_mtime_ns, str(top))
    folders = [str(top)] if top.is_dir() else []
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                facts = entry.stat(follow_symlinks=False)
                latest = max(latest, (facts.st_mtime_ns, entry.path))
                if stat.S_ISDIR(facts.st_mode):
                    folders.append(entry.path)
    return latest


def remove_copy(folder: Path) -> None:
    for each, _, _ in os.walk(folder):
        with suppress(OSError):
            os.chmod(each, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


class _DamagedError(Exception):
    """A piece does not have the hash that is its name."""


def _unpack(part: Part, chunks: Iterator[bytes], files: Path) -> None:
    data = b"".join(chunks)
    if hash_of(data) != part["piece"]:
        raise _DamagedError
    unpack = partial(_run, "tar", "-f", "-", "-C", files, *tar_options(part["left_out"]), data=data)
    try:
        unpack()
    except OSError:  # see `unpack` in scripts/site/inputs.sh
        unpack()


def _copy_large(part: Part, chunks: Iterator[bytes], files: Path) -> None:
    path = files / part["file"]
    path.parent.mkdir(parents=True, exist_ok=True)
    hashes = []
    with path.open("wb") as file:
        for chunk in chunks:
            hashes.append(hash_of(chunk))
            file.write(chunk)
    modes = {large_file_hash(hashes, False): 0o444, large_file_hash(hashes, True): 0o555}
    if part["piece"] not in modes:
        raise _DamagedError
    path.chmod(modes[part["piece"]])


def _copy_from_site(path: Path, files: Path) -> None:
    """No hash is known of the user's own files, so they must only hold still."""
    before = latest_change(path)
    _run("cp", "-RL", path, files)
    after = latest_change(path)
    if after != before:
        raise NodeError(f"{after[1]} changed while it was being copied")
    _run("chmod", "-R", "a-w", files)


def _run(*words: str | Path, data: bytes = b"") -> None:
    # The agent's main thread may collect the exit code first, so the output tells of success.
    argv = ["sh", "-c", '"$@" >&2 && echo done', "sh", *map(str, words)]
    result = subprocess.run(argv, input=data, capture_output=True)
    if not result.stdout:
        raise OSError(result.stderr.decode(errors="replace")[-600:].strip())
