"""Finds clusters, and logs in to a site only where that cannot be avoided."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from launcher.backends.registry import get_backend
from launcher.config.request import Request
from launcher.errors import AccessError, ConfigError
from launcher.hosts import HERE
from launcher.lifecycle import cluster_index
from launcher.lifecycle.cluster_index import IndexEntry
from launcher.lifecycle.request import resolve_request
from launcher.staging.site_folder import SiteFolder, remote_roots
from launcher.state.folder_store import stores_in
from launcher.state.model import Status
from launcher.state.store import ClusterStore, SiteRoot
from launcher.util.progress import log


@dataclass(frozen=True)
class Found:
    store: ClusterStore
    final: Status | None = None  # its last status, if this machine has seen it end


def find(site: str | Path | None, name: str | None, **place: str | bool | None) -> list[Found]:
    """The latest cluster of each name in each place, oldest first.

    `place` holds the options `ssh`, `namespace` and `workspace`.
    """
    request = resolve_request(site, **place)
    explicit = request.explicit_options
    entries = [entry for entry in cluster_index.entries() if _matches(entry, request, bool(site))]
    found = [Found(each.open(), each.final) for each in entries if name in (None, each.plan.name)]
    if not isinstance(place.get("ssh"), str) and "namespace" not in explicit:
        found += map(Found, _on_this_machine(request, bool(site), name))

    # What this machine knows is enough, unless the user names a place or it knows nothing.
    names_a_place = site or place.get("ssh") or explicit & {"namespace", "workspace"}
    knows_nothing = not found if name else not entries
    if names_a_place or knows_nothing:
        try:
            found += map(Found, _at_the_site(request, entries, name))
        except AccessError as error:
            if not (name and any(each.final for each in found)):
                raise
            log.warning("%s; this is what was last seen from here", error.message)
    return _latest_of_each_name(found, skip_unreadable=not name)


def roots_behind_ssh(request: Request) -> list[SiteRoot]:
    """The folders of the request's site that are reached with ssh."""
    entries = [entry for entry in cluster_index.entries() if _matches(entry, request, True)]
    return remote_roots(request, _roots_used_before(request, entries))


def _latest_of_each_name(found: list[Found], skip_unreadable: bool) -> list[Found]:
    by_job: dict[str, Found] = {}
    for each in found:
        try:
            plan = each.store.plan
            get_backend(plan.backend)  # its plugin may have been uninstalled
        except (ConfigError, OSError) as error:
            if not skip_unreadable:
                raise
            log.warning("%s is left out: %s", each.store.location, error)
        else:
            by_job.setdefault(plan.job_name, each)
    in_order = sorted(by_job.values(), key=lambda each: each.store.plan.created)
    latest = {each.store.name_slot: each for each in in_order}
    return [each for each in in_order if latest[each.store.name_slot] is each]


def _matches(entry: IndexEntry, request: Request, site_is_named: bool) -> bool:
    options = request.options
    if site_is_named and entry.plan.site != request.site.name:
        return False
    if "ssh" in request.explicit_options and (options.ssh or "") not in (True, entry.ssh):
        return False
    try:
        namespace = get_backend(entry.plan.backend).namespace_of(entry.plan)
    except ConfigError as error:  # its plugin has been uninstalled
        log.warning("%s: %s", entry.plan.name, error)
        return False
    return "namespace" not in request.explicit_options or namespace == options.namespace


def _on_this_machine(request: Request, site_is_named: bool, name: str | None) -> list[ClusterStore]:
    site = request.site
    own_root = None
    if not site.uses_workspace(HERE.environ):
        own_root = site.root()
    elif not request.host.ssh and HERE.has_program(request.caps.submit_program):
        own_root = SiteFolder.of(request).find()
    found: list[ClusterStore] = []
    if own_root:
        found += stores_in(SiteRoot(HERE, own_root), name)
    # Another root may belong to the same site, as a second workspace does.
    for root in cluster_index.local_roots():
        if root != own_root:
            stores = stores_in(SiteRoot(HERE, root), name)
            found += [store for store in stores if not site_is_named or _is_at(store, site.name)]
    return found


def _at_the_site(
    request: Request, entries: list[IndexEntry], name: str | None
) -> list[ClusterStore]:
    if request.caps.one_host and not entries:
        for option in ("ssh", "namespace"):
            if option in request.explicit_options and getattr(request.options, option):
                raise ConfigError(f"--{option} is for which site?", hint="add --site")
    backend = get_backend(request.site.backend)
    return list(backend.find(request, name, _roots_used_before(request, entries)))


def _roots_used_before(request: Request, entries: list[IndexEntry]) -> list[SiteRoot]:
    of_site = [entry for entry in entries if entry.ssh and entry.plan.site == request.site.name]
    roots = (entry.open().site_root for entry in of_site)
    return [root for root in roots if root]


def _is_at(store: ClusterStore, site: str) -> bool:
    try:
        return store.plan.site == site
    except (ConfigError, OSError):
        return False
