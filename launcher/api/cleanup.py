"""Clears what crashes have left, and old artifacts. Results and logs are never touched."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from launcher.errors import AccessError, SchedulerError
from launcher.hosts import HERE, Host
from launcher.lifecycle import cluster_index
from launcher.lifecycle.discover import find, folders_elsewhere
from launcher.lifecycle.reconcile import reconcile, withdraw_other_jobs
from launcher.lifecycle.request import resolve_request
from launcher.sites import Site
from launcher.staging import node_bundle
from launcher.staging.site_folder import SiteFolder, cache_for
from launcher.state.folder_store import FolderStore
from launcher.util import paths
from launcher.util.progress import log
from launcher.util.units import parse_time

_CLEAR_NODE_FOLDERS = """source "$1/folders.sh"; source "$1/stage.sh"; eval "$2"; find_bases
for base in "${ram_bases[@]}" "${disk_bases[@]}"; do
  for old in "$base"/launcher-??????; do
    is_abandoned "$old" && printf 'node-folder %s %s\\0' "$(du -sk "$old" | cut -f1)" "$old"
  done 2>/dev/null
  [ -n "$3" ] || clear_abandoned "$base" >/dev/null
done; true"""


class Cleared(msgspec.Struct, frozen=True):
    kind: str
    name: str
    size: int  # in bytes


def gc(
    site: str | Path | None = None,
    *,
    older_than: str = "14d",
    dry_run: bool = False,
    ssh: str | bool | None = None,
    namespace: str | None = None,
    workspace: str | None = None,
) -> list[Cleared]:
    """Clears up at `site`, or at every site used from this machine, and on this machine.

    An artifact goes once nothing has used it for `older_than`, and never while a cluster needs it.
    """
    seconds = parse_time(str(older_than))
    place = {"ssh": ssh, "namespace": namespace, "workspace": workspace}
    request, cleared = resolve_request(site, **place), []
    roots = dict.fromkeys(folders_elsewhere(request))
    is_here = request.site.backend != "kuberay" and not request.host.ssh
    if is_here and (root := SiteFolder.of(request).find()):
        roots[HERE, root] = None
    for found in find(site, None, **place):
        record = found.record
        if found.final and not site:  # no login for the sake of a cluster that is long over
            continue
        try:
            cleared += _settle(record, seconds, dry_run)
        except AccessError as error:
            log.warning("%s was left alone: %s", record.plan.name, error.message)
        else:
            roots |= {} if record.plan.kube else {(record.host, record.folder.parents[2]): None}
    script = (paths.shipped("scripts") / "gc.sh").read_text()
    for host, root in roots:
        cleared += _listed(host, script, root, seconds, "1" * dry_run)
    cleared += _node_folders(request.site, dry_run)
    cleared += _old_builds(cache_for(request), seconds, dry_run)
    return list(dict.fromkeys(cleared))


def _settle(record: FolderStore, seconds: int, dry_run: bool) -> list[Cleared]:
    """Looking at a cluster is what marks a crashed one as ended."""
    if not (status := reconcile(record)).ending:
        return []
    cluster_index.note_end(record, status)
    with suppress(SchedulerError):
        if not dry_run:
            withdraw_other_jobs(record)
    age = time.time() - datetime.fromisoformat(record.plan.created).timestamp()
    if age < seconds or not record.holds_objects():
        return []
    if not dry_run:
        record.dispose()
    return [Cleared("record", record.shown_folder, 0)]


def _node_folders(site: Site, dry_run: bool) -> list[Cleared]:
    """Those of local clusters. On a compute node, the user's next job there does it."""
    if not shutil.which("flock"):
        return []
    candidates = node_bundle.shell_settings(ramdisk=site.ramdisk, disk=site.disk, shared_folder="")
    return _listed(HERE, _CLEAR_NODE_FOLDERS, paths.shipped("scripts"), candidates, "1" * dry_run)


def _listed(host: Host, script: str, *arguments: str | int | Path) -> list[Cleared]:
    done = host.shell(script, *arguments)
    if done.code or done.stderr.strip():
        log.warning("not all could be cleared: %s", host.failure(done.code, done.stderr))
    lines = (os.fsdecode(line).split(" ", 2) for line in done.stdout.split(b"\0") if line)
    at = host.ssh and f"{host.ssh}:"
    return [Cleared(kind, at + path, int(size) * 1024) for kind, size, path in lines]


def _old_builds(cache: Path, seconds: int, dry_run: bool) -> Iterator[Cleared]:
    """Nodes never read these, and each can be built again from its lock."""
    for folder in cache.glob("builds/*"):
        is_old = time.time() - folder.stat().st_mtime > seconds
        with suppress(Timeout, OSError), FileLock(folder / "lock", timeout=0):
            for path in [folder] if is_old else folder.glob("work"):
                size = sum(file.lstat().st_size for file in path.rglob("*"))
                if not dry_run:
                    shutil.rmtree(path)
                yield Cleared("build" if is_old else "unfinished", str(path), size)
