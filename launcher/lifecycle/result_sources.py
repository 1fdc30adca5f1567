"""The two places that `pull` reads from: a shell at the site, or a cluster's saved record."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from launcher.hosts import Shell
from launcher.lifecycle.download import Download, differing, download
from launcher.node.protocol.constants import JOBS_SUBFOLDER
from launcher.node.protocol.pod_results import GATHERED, OUTPUT, WORKDIR, pulled_names
from launcher.node.protocol.trees import SYNCED_SUFFIX
from launcher.state.store import ClusterStore, parse_json
from launcher.util.files import write_file
from launcher.util.paths import shell_code
from launcher.util.progress import Advance

# `pull` follows symlinks, since their targets exist only at the site. Broken ones are skipped.
_LIST = """[ -d "$1" ] || exit 0
cd "$1" && LC_ALL=C find "$links" "${@:2}" -type f -printf '%s %T@ %p\\0'"""
# What has changed in each copy of a working folder, whose names match the pattern $2. A symlink
# that was uploaded with a copy may point to a whole data set.
_LIST_CHANGED = """[ -d "$1" ] && cd "$1" || exit 0
IFS=
for copy in $2; do
  [ -d "$copy" ] || continue
  LC_ALL=C find "$links" "$copy" -xtype l -prune -o -name __pycache__ -prune -o \\
    -cnewer "$1${copy#.}.taken" -type f -printf '%s %T@ %p\\0'
done"""
_THINNING = ("site/snapshot.sh", "site/thinning.sh")
_HARMLESS_FIND_ERRORS = r"No such file or directory|File system loop|Too many levels"


class ResultSource(ABC):
    """Lists results with their targets in `folder`, and copies them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problems: list[str] = []

    @abstractmethod
    def all_files(self) -> list[Download]: ...

    @abstractmethod
    def differing(self, files: Sequence[Download]) -> list[Download]:
        """Returns the files whose targets have other contents."""

    @abstractmethod
    def fetch(self, files: Sequence[Download], advance: Advance) -> dict[Download, str]:
        """Copies the files, and returns what kept each of the others from arriving."""

    def files_at(self, path: str) -> list[Download]:
        """Lists the results at `path`, which is in the output folder or the working folder."""
        files = self.all_files()
        for top in (self._folder, self._folder / WORKDIR):
            wanted = os.path.normpath(top / path)
            if found := [each for each in files if each.target.is_relative_to(wanted)]:
                return [replace(f, target=self._folder / f.target.relative_to(top)) for f in found]
        return []


class SavedResults(ResultSource):
    def __init__(self, folder: Path, contents: dict[str, bytes]) -> None:
        super().__init__(folder)
        self._contents = {Path(name): data for name, data in contents.items()}

    def all_files(self) -> list[Download]:
        files = self._contents.items()
        return [Download(name, len(data), self._folder / name) for name, data in files]

    def differing(self, files: Sequence[Download]) -> list[Download]:
        def is_same(file: Download) -> bool:
            return file.target.is_file() and file.target.read_bytes() == self._contents[file.source]

        return [file for file in files if not is_same(file)]

    def fetch(self, files: Sequence[Download], advance: Advance) -> dict[Download, str]:
        for file in files:
            write_file(file.target, self._contents[file.source])
        return {}


class ResultsAtSite(ResultSource):
    def __init__(
        self, folder: Path, store: ClusterStore, shell: Shell, follows_links: bool = True
    ) -> None:
        super().__init__(folder)
        self._links = "-L" if follows_links else "-P"
        self._store = store
        self._shell = shell

    def all_files(self) -> list[Download]:
        """Lists the output folder, and what the job changed in its copy of the working folder."""
        store = self._store
        if store.result_roots:
            return self._gathered_files()
        files = self._list(store.output, self._folder, ".")
        if store.plan.snapshot:
            changed = self._list(store.working_copy, self._folder / WORKDIR, ".", by=_LIST_CHANGED)
            files += self._without_synced(changed) if store.plan.takes_updates else changed
        if store.plan.has_job_folders:
            jobs = self._folder / JOBS_SUBFOLDER
            files += self._list(store.cluster.submitted, jobs, "./*/workdir", by=_LIST_CHANGED)
        return files

    def files_at(self, path: str) -> list[Download]:
        """Any file at the site can be named, and not only a result."""
        is_scattered = self._store.result_roots or Path(path).parts[:1] == (JOBS_SUBFOLDER,)
        gathered = super().files_at(path) if is_scattered else []
        for base in (self._store.output, Path(self._store.plan.workdir)):
            whole = Path(os.path.normpath(base / path))
            top = base if whole.is_relative_to(base) and not os.path.isabs(path) else whole.parent
            wanted = f"./{whole.relative_to(top)}"
            files = self._list(top, self._folder, wanted)
            if files := self._thinned_files(top, wanted) + files:
                return files + gathered
        return gathered

    def differing(self, files: Sequence[Download]) -> list[Download]:
        return differing(self._shell, files)

    def fetch(self, files: Sequence[Download], advance: Advance) -> dict[Download, str]:
        return download(self._shell, files, advance)

    def _thinned_files(self, top: Path, wanted: str) -> list[Download]:
        """Lists the wanted files that `gc` has taken out of the working copy, and restores them."""
        store = self._store
        copy = store.working_copy
        whole = top / wanted
        if not (store.site_root and store.plan.snapshot and whole.is_relative_to(copy)):
            return []
        result = self._shell.shell(shell_code(*_THINNING) + 'cd "$1" && restore_copy', store.folder)
        if result.code:
            self.problems.append(f"{copy} is not whole: {result.error_text}")
        inside = f"./{whole.relative_to(copy)}"
        restored = self._list(Path(f"{copy}.restored"), copy, inside)
        return [replace(f, target=self._folder / f.target.relative_to(top)) for f in restored]

    def _without_synced(self, files: list[Download]) -> list[Download]:
        """Leaves out the files of the working copy that are as an update has written them."""
        copy = self._store.working_copy
        data = self._store.read_files(Path(f"{copy}{SYNCED_SUFFIX}"))[0]
        stamps = parse_json(data, dict[str, tuple[int, float]]) or {}
        synced = {(copy / name, *stamp) for name, stamp in stamps.items()}
        return [each for each in files if (each.source, each.size, each.modified) not in synced]

    def _gathered_files(self) -> list[Download]:
        stored = {
            str(file.target): file
            for root in self._store.result_roots
            for file in self._list(root, Path(), OUTPUT, GATHERED)
        }
        names = pulled_names({name: file.modified for name, file in stored.items()})
        return [replace(file, target=self._folder / names[name]) for name, file in stored.items()]

    def _list(self, base: Path, folder: Path, *search: str, by: str = _LIST) -> list[Download]:
        """Lists what `search` finds in `base`, with targets in `folder`."""
        result = self._shell.shell(f"links={self._links}\n{by}", base, *search)
        complaints = result.stderr.splitlines()
        self.problems += [each for each in complaints if not re.search(_HARMLESS_FIND_ERRORS, each)]
        if result.code and not complaints:
            self.problems.append(f"{base} could not be listed, with exit code {result.code}")
        files = []
        for entry in filter(None, result.stdout.split(b"\0")):
            size, modified, name = os.fsdecode(entry).split(" ", 2)
            if not os.path.isabs(name) and ".." not in Path(name).parts:
                files.append(Download(base / name, int(size), folder / name, float(modified)))
        return files


@contextmanager
def open_source(
    store: ClusterStore, folder: Path, follows_links: bool = True
) -> Iterator[ResultSource]:
    with store.open_results() as way:
        yield (
            SavedResults(folder, way)
            if isinstance(way, dict)
            else ResultsAtSite(folder, store, way, follows_links)
        )
