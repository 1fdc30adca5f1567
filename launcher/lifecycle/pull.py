"""Downloads a cluster's results. An existing file is replaced only if the user asks for that."""

from __future__ import annotations

import os
import re
from pathlib import Path

from launcher.errors import ClusterError
from launcher.hosts import Shell
from launcher.lifecycle.download import Download, differing, download
from launcher.lifecycle.pull_folder import PullFolder
from launcher.lifecycle.ray_results import mention_ray_results
from launcher.state.store import ClusterStore
from launcher.util.files import write_file
from launcher.util.progress import log
from launcher.util.units import counted

_WORKDIR_SUBFOLDER = "workdir"
# Follow symlinks, since their targets exist only at the site. Broken ones are skipped.
_LIST = """[ -d "$1" ] || exit 0
cd "$1" && LC_ALL=C find -L "${@:2}" -type f -printf '%s %p\\0'"""
_HARMLESS_FIND_ERRORS = r"No such file or directory|File system loop|Too many levels"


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
    destination = PullFolder(store, name, output)
    folder = destination.path
    problems: list[str] = []
    saved = store.saved_results(wanted)  # None if the files can still be read where they are
    if saved is not None:
        files = [Download(Path(file), len(data), folder / file) for file, data in saved.items()]
    else:
        listed = [file for path in wanted for file in _files_at(store, path, folder, problems)]
        listed = listed or _result_files(store, folder, problems)
        files = list({file.target: file for file in listed}.values())
    destination.make_way()
    new = [file for file in files if not os.path.lexists(file.target)]
    others = _differing(store, [file for file in files if os.path.lexists(file.target)], saved)
    to_fetch = new + others if overwrite else new
    if files:
        destination.mark(is_whole_run=not wanted)
    failed = _fetch(store, to_fetch, saved)
    problems += [f"{file.source} {why}" for file, why in failed.items()]
    if not files and not problems:
        log.warning("%s has left no files in %s", name, store.output)
    else:
        same = len(files) - len(new) - len(others)
        rest = f"; {same} were there already" if same else ""
        log.info("Pulled %s to %s%s", counted(len(to_fetch) - len(failed), "file"), folder, rest)
    if not wanted:
        mention_ray_results(store, name, has_shell=saved is None)
    if problems:
        raise ClusterError(
            "some files could not be read at the site", detail=_first_lines(problems)
        )
    if others and not overwrite:
        raise ClusterError(
            f"kept {counted(len(others), 'file')} here with other contents than at the site",
            detail=_first_lines([str(file.target) for file in others]),
            hint="--overwrite, or another --output",
        )
    return [file.target for file in to_fetch]


def _differing(
    store: ClusterStore, files: list[Download], saved: dict[str, bytes] | None
) -> list[Download]:
    if saved is None:
        return differing(store.shell(), files)
    return [
        file
        for file in files
        if not (file.target.is_file() and file.target.read_bytes() == saved[str(file.source)])
    ]


def _fetch(
    store: ClusterStore, files: list[Download], saved: dict[str, bytes] | None
) -> dict[Download, str]:
    if saved is None:
        return download(store.shell(), files) if files else {}
    for file in files:
        write_file(file.target, saved[str(file.source)])
    return {}


def _first_lines(lines: list[str]) -> str:
    return "\n".join([*lines[:10], "..."] if len(lines) > 10 else lines)


def _result_files(store: ClusterStore, folder: Path, problems: list[str]) -> list[Download]:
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


def _files_at(store: ClusterStore, path: str, folder: Path, problems: list[str]) -> list[Download]:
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
) -> list[Download]:
    """Runs `find SEARCH` in `base` at the site, and appends its error messages to `problems`."""
    files = []
    result = shell.shell(_LIST, base, *search)
    problems += [
        line for line in result.stderr.splitlines() if not re.search(_HARMLESS_FIND_ERRORS, line)
    ]
    for entry in filter(None, result.stdout.split(b"\0")):
        size, name = os.fsdecode(entry).split(" ", 1)
        if not os.path.isabs(name) and ".." not in Path(name).parts:
            files.append(Download(base / name, int(size), folder / name))
    return files
