"""Points out results in ~/ray_results, where Ray Tune and Train write unless told otherwise."""

from __future__ import annotations

import os
import shlex

from launcher.state.store import ClusterStore, Period
from launcher.util.progress import log
from launcher.util.text import printable

_MOST_SHOWN = 5
# An experiment's own files are just inside its folder, so its trials need not be searched.
_LIST = """[ -d ~/ray_results ] || exit 0
find -H ~/ray_results -mindepth 2 -maxdepth 2 "$@" -printf '%h\\0'"""
_ADVICE = 'RunConfig(storage_path=os.environ["LAUNCHER_OUTPUT_DIR"]) puts them among the results'


def mention_ray_results(store: ClusterStore, reference: str) -> None:
    """Logs a warning if experiments were written there while the cluster ran."""
    store, state = store.latest()
    periods = store.periods(state, has_ended=bool(state.ending))
    folders = _written_during(store, list(filter(None, periods)))
    if not folders:
        return
    shown = folders[:_MOST_SHOWN]
    lines = [
        f"Ray Tune or Train wrote to ~/ray_results while {reference} ran, which was not pulled:"
    ]
    lines += shown
    if len(folders) > len(shown):
        lines.append(f"and {len(folders) - len(shown)} more")
    options = " ".join(f"--path {shlex.quote(folder)}" for folder in folders)
    lines.append(f"try: launcher pull {reference} {options}")
    lines.append(f"next time: {_ADVICE}")
    log.warning("%s", "\n  ".join(map(printable, lines)))


def _written_during(store: ClusterStore, periods: list[Period]) -> list[str]:
    folders: set[bytes] = set()
    for period in periods:
        times = ["-newermt", f"@{period.start:.6f}"]
        if period.end:
            times += ["!", "-newermt", f"@{period.end:.6f}"]
        folders.update(store.shell().shell(_LIST, *times).stdout.split(b"\0"))
    return sorted(os.fsdecode(folder) for folder in folders if folder)
