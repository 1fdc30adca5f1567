"""Brings a cluster's results to this machine, and replaces nothing unless told to."""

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
from launcher.state.store import ClusterStore
from launcher.util import paths
from launcher.util.files import atomic_path, write_file
from launcher.util.hashing import CHUNK, sha256_of
from launcher.util.progress import log, step
from launcher.util.units import counted, show_size

_BATCH = 500
_CHANGED = "workdir"
# Links are followed, since what they point to is at the site. A broken one is passed over.
_LIST = """[ -d "$1" ] || exit 0
cd "$1" && LC_ALL=C find -L "${@:2}" -type f -printf '%s %p\\0'"""
_HARMLESS = r"No such file or directory|File system loop|Too many levels"


@dataclass(frozen=True)
class _File:
    source: Path
    size: int
    target: Path
    contents: bytes | None = None  # if they are at hand already


def pull(
    store: ClusterStore, wanted: list[str], output: str | Path | None, overwrite: bool
) -> list[Path]:
    """Copies the results, or the `wanted` paths, to `output`. Returns the files that it wrote."""
    name = store.plan.name
    if not store.exists():
        raise ClusterError(
            f"the folder of {name} is gone: {store.location}",
            detail="its workspace may have expired, or the site has cleaned its scratch space",
        )
    folder = paths.expand_user(output or Path("results", name))
    missed: list[str] = []
    saved = store.saved_results(wanted)
    if saved is not None:
        files = [_File(Path(file), len(data), folder / file, data) for file, data in saved.items()]
    else:
        listed = [file for path in wanted for file in _named(store, path, folder, missed)]
        listed = listed or _results(store, folder, missed)
        files = list({file.target: file for file in listed}.values())
    new = [file for file in files if not os.path.lexists(file.target)]
    differing = _differing(store, [file for file in files if os.path.lexists(file.target)])
    due = new + differing if overwrite else new
    if due and not output and not folder.exists():
        folder.mkdir(parents=True)
        (folder / ".launcherignore").write_text("# Keeps these out of the next job's copy.\n*\n")
    failed = _fetch(store, due)
    missed += [f"{file.source} was gone or unreadable" for file in failed]
    if not files and not missed:
        log.warning("%s has left no files in %s", name, store.attempt.output)
    else:
        same = len(files) - len(new) - len(differing)
        rest = f"; {same} were there already" if same else ""
        log.info("Pulled %s to %s%s", counted(len(due) - len(failed), "file"), folder, rest)
    if missed:
        raise ClusterError("not everything could be read at the site", detail=_first_lines(missed))
    if differing and not overwrite:
        raise ClusterError(
            f"kept {counted(len(differing), 'file')} here with other contents than at the site",
            detail=_first_lines([str(file.target) for file in differing]),
            hint="--overwrite, or another --output",
        )
    return [file.target for file in due]


def _first_lines(lines: list[str]) -> str:
    return "\n".join([*lines[:10], "..."] if len(lines) > 10 else lines)


def _results(store: ClusterStore, folder: Path, missed: list[str]) -> list[_File]:
    files = _listed(store.shell(), store.attempt.output, folder, missed, ".")
    if store.plan.snapshot:
        changed = ["-name", "__pycache__", "-prune", "-o", "-cnewer", f"{store.working_copy}.taken"]
        # A link that came with the copy may lead to a whole data set.
        changed[:0] = ["-xtype", "l", "-prune", "-o"]
        files += _listed(
            store.shell(), store.working_copy, folder / _CHANGED, missed, ".", *changed
        )
    return files


def _named(store: ClusterStore, path: str, folder: Path, missed: list[str]) -> list[_File]:
    """A path is looked for among the results, and then in the working folder."""
    bases = [store.attempt.output, Path(store.plan.workdir)]
    for base in bases:
        whole = Path(os.path.normpath(base / path))
        top = base if whole.is_relative_to(base) and not os.path.isabs(path) else whole.parent
        if files := _listed(store.shell(), top, folder, missed, f"./{whole.relative_to(top)}"):
            return files
    raise ClusterError(
        f"{store.plan.name} has no files at {path!r}",
        detail="" if os.path.isabs(path) else "\n".join(f"not under {base}" for base in bases),
    )


def _listed(shell: Shell, base: Path, folder: Path, missed: list[str], *search: str) -> list[_File]:
    files = []
    result = shell.shell(_LIST, base, *search)
    missed += [line for line in result.stderr.splitlines() if not re.search(_HARMLESS, line)]
    for entry in filter(None, result.stdout.split(b"\0")):
        size, name = os.fsdecode(entry).split(" ", 1)
        if not os.path.isabs(name) and ".." not in Path(name).parts:
            files.append(_File(base / name, int(size), folder / name))
    return files


def _differing(store: ClusterStore, files: list[_File]) -> list[_File]:
    """The files whose copies here have other contents. Both ends hash them, to spare a transfer."""
    alike = [f for f in files if f.target.is_file() and f.target.stat().st_size == f.size]
    same = {f for f in alike if f.contents is not None and f.contents == f.target.read_bytes()}
    for batch in _batches([file for file in alike if file.contents is None]):
        result = store.shell().shell("xargs -0 sha256sum --", data=_names(batch))
        said = result.stdout.split(b"\n")[:-1]
        if len(said) == len(batch):  # unless one has gone meanwhile
            hashes = (line.lstrip(b"\\")[:64].decode() for line in said)
            same |= {f for f, h in zip(batch, hashes, strict=True) if sha256_of(f.target) == h}
    return [file for file in files if file not in same]


def _fetch(store: ClusterStore, files: list[_File]) -> list[_File]:
    """Writes the files here, and returns those that did not arrive."""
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
    """Each file that has arrived whole leaves `pending`, so a break costs one file at most."""
    # Exit code 1 says that a file changed as it was read, as a running job's may.
    script = "tar -cPh --hard-dereference --ignore-failed-read --null -T - || [ $? = 1 ]"
    names = _names([file for same in pending.values() for file in same])
    stream = io.BufferedReader(_Chunks(shell.stream(script, data=names)), CHUNK)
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


def _names(files: list[_File]) -> bytes:
    return b"".join(bytes(file.source) + b"\0" for file in files)


def _batches(files: list[_File]) -> Iterator[list[_File]]:
    return (files[start : start + _BATCH] for start in range(0, len(files), _BATCH))


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._held = self._held or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count] = self._held[:count]
        self._held = self._held[count:]
        return count
