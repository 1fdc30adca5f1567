"""Finds clusters, logging in only where that cannot be helped."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from launcher.config.request import Request
from launcher.errors import AccessError, ConfigError
from launcher.hosts import HERE, Host, host_at
from launcher.lifecycle import cluster_index
from launcher.lifecycle.cluster_index import IndexEntry
from launcher.lifecycle.request import resolve_request
from launcher.staging.site_folder import SiteFolder
from launcher.state.folder_store import FolderStore, records_in
from launcher.state.model import Status
from launcher.util.progress import log


@dataclass(frozen=True)
class Found:
    record: FolderStore
    final: Status | None = None  # its last status, if this machine has seen it end


def find(site: str | Path | None, name: str | None, **place: str | bool | None) -> list[Found]:
    """The latest cluster of each name in each place, oldest first."""
    request = resolve_request(site, **place)
    marks = [mark for mark in cluster_index.bookmarks() if _matches(mark, request, bool(site))]
    found = [Found(mark.record(), mark.final) for mark in marks if name in (None, mark.plan.name)]
    # What this machine knows is enough, unless the user points at a place.
    pointed = bool(site) or bool(
        request.explicit_options & {"namespace", "workspace"} or place.get("ssh")
    )
    if not isinstance(place.get("ssh"), str) and "namespace" not in request.explicit_options:
        found += map(Found, _on_this_machine(request, bool(site), name))
    if pointed or not (found if name else marks):
        try:
            found += map(Found, _at_the_site(request, marks, name))
        except AccessError as error:
            if not (name and any(each.final for each in found)):
                raise
            log.warning("%s; this is what was last seen from here", error.message)

    by_job: dict[str, Found] = {}
    for each in found:
        try:
            by_job.setdefault(each.record.plan.job_name, each)
        except ConfigError as error:
            if name:
                raise
            log.warning("%s", error)
    in_order = sorted(by_job.values(), key=lambda each: each.record.plan.created)
    latest = {each.record.place: each for each in in_order}
    return [each for each in in_order if latest[each.record.place] is each]


def _matches(mark: IndexEntry, request: Request, site_named: bool) -> bool:
    options, kube = request.options, mark.plan.kube
    if "ssh" in request.explicit_options and (options.ssh or "") not in (True, mark.ssh):
        return False
    if "namespace" in request.explicit_options and (
        not kube or kube.namespace != options.namespace
    ):
        return False
    return not site_named or mark.plan.site == request.site.name


def _on_this_machine(request: Request, site_named: bool, name: str | None) -> list[FolderStore]:
    site, own = request.site, None
    if not site.uses_workspace(HERE.environ):
        own = site.root()
    elif not request.host.ssh and HERE.has_program(site.submitter):
        own = SiteFolder.of(request).find()
    found = records_in(HERE, own, name) if own else []
    for root in filter(lambda root: root != own, cluster_index.known_roots()):
        # Such as another workspace of the same site.
        found += [r for r in records_in(HERE, root, name) if not site_named or _is_at(r, site.name)]
    return found


def _at_the_site(request: Request, marks: list[IndexEntry], name: str | None) -> list[FolderStore]:
    site, options = request.site, request.options
    if site.backend == "kuberay":
        from launcher.backends.kuberay.store import records_for

        return list(records_for(request, name))
    if site.backend == "local" and not marks:
        for option in ("ssh", "namespace"):
            if option in request.explicit_options and getattr(options, option):
                raise ConfigError(f"--{option} is for which site?", hint="add --site")
    places = _places(request, marks)
    return [r for host, root in places for r in records_in(host, root, name)]


def folders_elsewhere(request: Request) -> list[tuple[Host, Path]]:
    """The site's folders that are reached over ssh."""
    marks = [mark for mark in cluster_index.bookmarks() if _matches(mark, request, True)]
    return _places(request, marks)


def _places(request: Request, marks: list[IndexEntry]) -> list[tuple[Host, Path]]:
    """The hosts and folders that were used for this site before, rather than the profile's."""
    site, options = request.site, request.options
    used = [mark for mark in marks if mark.ssh and mark.plan.site == site.name]
    places: list[tuple[Host, Path | None]] = []
    if request.host.ssh and (options.ssh or not used):
        places.append((request.host, SiteFolder.of(request).find()))
    if request.host.ssh or site.backend != "local":
        wanted = [mark for mark in used if options.ssh in (None, mark.ssh)]
        places += [(host_at(mark.ssh), Path(mark.folder).parents[2]) for mark in wanted]
    return [(host, root) for host, root in dict.fromkeys(places) if root]


def _is_at(record: FolderStore, site: str) -> bool:
    try:
        return record.plan.site == site
    except ConfigError:
        return False
