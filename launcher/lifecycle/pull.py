"""Downloads a cluster's results. An existing file is replaced only if the user asks for that."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from launcher.errors import ClusterError
from launcher.lifecycle.download import Download
from launcher.lifecycle.pull_folder import PullFolder
from launcher.lifecycle.ray_results import mention_ray_results
from launcher.lifecycle.result_sources import ResultsAtSite, ResultSource, SavedResults
from launcher.state.head_client import ask
from launcher.state.store import ClusterStore, ResultsGoneError
from launcher.util.progress import log, step
from launcher.util.units import counted, show_size

OnConflict = Literal["refuse", "overwrite", "keep both"]
_SECOND_COPY = ".final"


class Pull:
    """One copy of the results, or of the `wanted` paths, to `output`."""

    def __init__(
        self, store: ClusterStore, name: str, wanted: list[str], output: str | Path | None
    ) -> None:
        """`name` is the cluster's, or NAME/N for an earlier run."""
        self._store = store
        self._name = name
        self._wanted = wanted
        self._destination = PullFolder(store, name, output)
        self.folder = self._destination.path

    def run(self, on_conflict: OnConflict) -> list[Path]:
        """Returns the files that were written.

        Raises ClusterError, after copying the rest, if a file cannot be read, or if a local file
        differs and `on_conflict` refuses that.
        """
        store = self._store
        if not store.exists():
            raise ClusterError(
                f"the folder of {self._name} is gone: {store.location}",
                detail="`launcher rm`, an expired workspace or the site's purge may have taken it",
            )
        state = store.read_state()
        if state.ending and state.results and state.results.lost:
            log.warning("%s", state.results.lost)
        if state.results and state.results.pulled_to:
            log.warning("all the results were pulled to %s", state.results.pulled_to)
        try:
            results = store.open_results()
        except ResultsGoneError:
            if self._wanted or not self._destination.holds_this_run():
                raise
            log.info("The results of %s have been pulled to %s already", self._name, self.folder)
            return []
        with results as way:
            if isinstance(way, dict):
                return self._copy(SavedResults(self.folder, way), on_conflict)[1]
            source = ResultsAtSite(self.folder, store, way)
            if store.result_roots and state.ready and not state.outcome:
                self._gather(source)
            files, written = self._copy(source, on_conflict)
            if state.ending and store.claim and not (self._wanted or store.other_owner):
                self._delete_claim(source, files)
            return written

    def _gather(self, source: ResultSource) -> None:
        link, answer = ask(self._store.head_route(), "its nodes' results", do="gather")
        link.close()
        if not self._wanted:
            source.problems += [f"{each} has not reached the head" for each in answer["absent"]]

    def _copy(
        self, source: ResultSource, on_conflict: OnConflict
    ) -> tuple[list[Download], list[Path]]:
        """Returns all the files, and the paths that were written."""
        listed = [file for path in self._wanted for file in self._files_at(source, path)]
        files = list({file.target: file for file in listed or source.all_files()}.values())
        self._destination.make_way()
        new = [file for file in files if not os.path.lexists(file.target)]
        others = source.differing([file for file in files if os.path.lexists(file.target)])
        to_fetch = new if on_conflict == "refuse" else new + others
        if on_conflict == "keep both" and others:
            log.warning("where a file here differs, the new one ends in %s", _SECOND_COPY)
            to_fetch = new + [replace(f, target=Path(f"{f.target}{_SECOND_COPY}")) for f in others]
        if files:
            self._destination.mark(is_whole_run=not self._wanted)
        failed: dict[Download, str] = {}
        if to_fetch:
            size = sum(file.size for file in to_fetch)
            what = f"Pulling {counted(len(to_fetch), 'file')} ({show_size(size)})"
            with step(what, size) as advance:
                failed = source.fetch(to_fetch, advance)
        problems = source.problems + [f"{file.source} {why}" for file, why in failed.items()]
        if not files and not problems:
            log.warning("%s has left no files in %s", self._name, self._store.output)
        else:
            same = len(files) - len(new) - len(others)
            rest = f"; {same} were there already" if same else ""
            count = counted(len(to_fetch) - len(failed), "file")
            log.info("Pulled %s to %s%s", count, self.folder, rest)
        if not self._wanted and self._store.site_root:
            mention_ray_results(self._store, self._name)
        if problems:
            message = "some files could not be read at the site"
            raise ClusterError(message, detail=_first_lines(problems))
        if others and on_conflict == "refuse":
            raise ClusterError(
                f"kept {counted(len(others), 'file')} here with other contents than at the site",
                detail=_first_lines([str(file.target) for file in others]),
                hint="--overwrite, or another --output",
            )
        return files, [file.target for file in to_fetch]

    def _files_at(self, source: ResultSource, path: str) -> list[Download]:
        if files := source.files_at(path):
            return files
        bases = () if os.path.isabs(path) else (self._store.output, self._store.plan.workdir)
        detail = "\n".join([*(f"not under {base}" for base in bases), *source.problems])
        raise ClusterError(f"{self._name} has no files at {path!r}", detail=detail)

    def _delete_claim(self, source: ResultSource, files: list[Download]) -> None:
        """Deletes the volume once each file's hash has been compared, and it is on disk here."""
        claim = self._store.claim
        if unequal := source.differing(files):
            raise ClusterError(
                f"some files here differ from those on pvc:{claim}, so that was kept",
                detail=_first_lines([str(file.target) for file in unequal]),
                hint="--overwrite",
            )
        for file in files:
            with suppress(OSError), file.target.open("rb") as copy:  # not every file system can
                os.fsync(copy.fileno())
        self._store.delete_claim()
        log.info("Deleted pvc:%s, as all of its files are here", claim)


def _first_lines(lines: list[str]) -> str:
    return "\n".join([*lines[:10], "..."] if len(lines) > 10 else lines)
