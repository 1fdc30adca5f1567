"""Downloads a cluster's results. An existing file is replaced only if the user asks for that."""

from __future__ import annotations

import io
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import ClusterError
from launcher.hosts import Shell
from launcher.lifecycle.ray_results import mention_ray_results
from launcher.state.store import ClusterStore
from launcher.util import paths
from launcher.util.files import atomic_path, write_file
from launcher.util.hashing import CHUNK, sha256_of
from launcher.util.progress import log, step
from launcher.util.units import counted, show_size

_FILES_PER_BATCH = 500
_WORKDIR_SUBFOLDER = "workdir"
# Follow symlinks, since their targets exist only at the site. Broken ones are skipped.
_LIST = """[ -d "$1" ] || exit 0
cd "$1" && LC_ALL=C find -L "${@:2}" -type f -printf '%s %p\\0'"""
_HARMLESS_FIND_ERRORS = r"No such file or directory|File system loop|Too many levels"


@dataclass(frozen=True)
class _File:
    source: Path
    size: int
    target: Path
    contents: bytes | None = None  # set if the store has returned the data already


def pull(
    store: ClusterStore, name: str, wanted: list[str], output: str | Path | None, overwrite: bool
) -> list[Path]:
    """Copies the results, or the `wanted` paths, to `output`, and returns the files written.

    `name` is the cluster's, or NAME/N for an earlier run. Raises ClusterError, after copying the
    rest, if a file cannot be read or if a local file differs and `overwrite` is not set.
    """
    if not store.exists():
        raise ClusterError(
            f"the folder of {name} is gone: {store.location}",
            detail="its workspace may have expired, or the site has cleaned its scratch space",
        )
    folder = paths.expand_user(output or Path("results", name.replace("/", "-run")))
    problems: list[str] = []
    saved = store.saved_results(wanted)
    if saved is not None:
        files = [_File(Path(file), len(data), folder / file, data) for file, data in saved.items()]
    else:
        listed = [file for path in wanted for file in _files_at(store, path, folder, problems)]
        listed = listed or _result_files(store, folder, problems)
        files = list({file.target: file for file in listed}.values())
    new = [file for file in files if not os.path.lexists(file.target)]
    differing = _differing(store, [file for file in files if os.path.lexists(file.target)])
    to_fetch = new + differing if overwrite else new
    if to_fetch and not output and not folder.exists():
        folder.mkdir(parents=True)
        (folder / ".launcherignore").write_text("# Keeps these out of the next job's copy.\n*\n")
    failed = _fetch(store, to_fetch)
    problems += [f"{file.source} was gone or unreadable" for file in failed]
    if not files and not problems:
        log.warning("%s has left no files in %s", name, store.output)
    else:
        same = len(files) - len(new) - len(differing)
        rest = f"; {same} were there already" if same else ""
        log.info("Pulled %s to %s%s", counted(len(to_fetch) - len(failed), "file"), folder, rest)
    if not wanted:
        mention_ray_results(store, name, has_shell=saved is None)
    if problems:
        raise ClusterError(
            "some files could not be read at the site", detail=_first_lines(problems)
        )
    if differing and not overwrite:
        raise ClusterError(
            f"kept {counted(len(differing), 'file')} here with other contents than at the site",
            detail=_first_lines([str(file.target) for file in differing]),
            hint="--overwrite, or another --output",
        )
    return [file.target for file in to_fetch]


def _first_lines(lines: list[str]) -> str:
    return "\n".join([*lines[:10], "..."] if len(lines) > 10 else lines)


def _result_files(store: ClusterStore, folder: Path, problems: list[str]) -> list[_File]:
    """Lists the output folder, and the files that the job changed in its copy of the workdir."""
    files = _list_files(store.shell(), store.output, folder, problems, ".")
    if store.plan.snapshot:
        # A symlink that was uploaded with the copy may point to a whole data set.
        changed = ["-xtype", "l", "-prune", "-o"]
        changed += ["-name", "__pycache__", "-prune", "-o"]
        changed += ["-cnewer", f"{store.working_copy}.taken"]
        files += _list_files(
            store.shell(), store.working_copy, folder / _WORKDIR_SUBFOLDER, problems, ".", *changed
        )
    return files


def _files_at(store: ClusterStore, path: str, folder: Path, problems: list[str]) -> list[_File]:
    """Lists the files at `path`, looking in the output folder and then in the working folder."""
    bases = [store.output, Path(store.plan.workdir)]
    for base in bases:
        whole = Path(os.path.normpath(base / path))
        top = base if whole.is_relative_to(base) and not os.path.isabs(path) else whole.parent
        if files := _list_files(
            store.shell(), top, folder, problems, f"./{whole.relative_to(top)}"
        ):
            return files
    raise ClusterError(
        f"{store.plan.name} has no files at {path!r}",
        detail="" if os.path.isabs(path) else "\n".join(f"not under {base}" for base in bases),
    )


def _list_files(
    shell: Shell, base: Path, folder: Path, problems: list[str], *search: str
) -> list[_File]:
    """Runs `find SEARCH` in `base` at the site, and appends its error messages to `problems`."""
    files = []
    result = shell.shell(_LIST, base, *search)
    problems += [
        line for line in result.stderr.splitlines() if not re.search(_HARMLESS_FIND_ERRORS, line)
    ]
    for entry in filter(None, result.stdout.split(b"\0")):
        size, name = os.fsdecode(entry).split(" ", 1)
        if not os.path.isabs(name) and ".." not in Path(name).parts:
            files.append(_File(base / name, int(size), folder / name))
    return files


def _differing(store: ClusterStore, files: list[_File]) -> list[_File]:
    """Returns the files whose local copies differ. It compares hashes, to avoid a download."""
    same = set()
    to_hash = []
    for file in files:
        if not file.target.is_file() or file.target.stat().st_size != file.size:
            continue
        if file.contents is None:
            to_hash.append(file)
        elif file.contents == file.target.read_bytes():
            same.add(file)
    for batch in _batches(to_hash):
        result = store.shell().shell("xargs -0 sha256sum --", data=_nul_separated_sources(batch))
        lines = result.stdout.split(b"\n")[:-1]
        if len(lines) != len(batch):  # a file has been deleted since it was listed
            continue
        for file, line in zip(batch, lines, strict=True):
            if sha256_of(file.target) == line.lstrip(b"\\")[:64].decode():
                same.add(file)
    return [file for file in files if file not in same]


def _fetch(store: ClusterStore, files: list[_File]) -> list[_File]:
    """Downloads the files, and returns those that did not arrive."""
    for file in files:
        if file.contents is not None:
            write_file(file.target, file.contents)
    failed: list[_File] = []
    if not (files := [file for file in files if file.contents is None]):
        return failed
    shell = store.shell()
    total = sum(file.size for file in files)
    with step(f"Pulling {counted(len(files), 'file')} ({show_size(total)})", total) as advance:
        for batch in _batches(files):
            pending: dict[str, list[_File]] = {}
            for file in batch:
                pending.setdefault(str(file.source), []).append(file)
            shell.retry(lambda: _fetch_pending(shell, pending, advance))  # noqa: B023
            failed += [file for same in pending.values() for file in same]
    return failed


def _fetch_pending(
    shell: Shell, pending: dict[str, list[_File]], advance: Callable[[int], None]
) -> None:
    """Downloads `pending` and removes each finished file from it, so that a retry skips those."""
    # Exit code 1 says that a file changed as it was read, as a running job's may.
    script = "tar -cPh --hard-dereference --ignore-failed-read --null -T - || [ $? = 1 ]"
    names = _nul_separated_sources([file for same in pending.values() for file in same])
    stream = io.BufferedReader(_ChunkReader(shell.stream(script, data=names)), CHUNK)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as tar:
        for member in tar:
            if not (member.isfile() and (waiting := pending.get(member.name))):
                continue
            contents = tar.extractfile(member)
            assert contents
            with atomic_path(waiting[0].target) as partial:
                mode = 0o666 | member.mode & 0o111
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                    while chunk := contents.read(CHUNK):
                        advance(file.write(chunk))
                os.utime(partial, (member.mtime, member.mtime))
            del waiting[0]
            if not waiting:
                del pending[member.name]
    stream.read()


def _nul_separated_sources(files: list[_File]) -> bytes:
    return b"".join(bytes(file.source) + b"\0" for file in files)


def _batches(files: list[_File]) -> Iterator[list[_File]]:
    return (
        files[start : start + _FILES_PER_BATCH] for start in range(0, len(files), _FILES_PER_BATCH)
    )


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
