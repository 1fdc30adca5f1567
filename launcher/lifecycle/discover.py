"""Finds clusters, and logs in to a site only where that cannot be avoided."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from launcher.backends.registry import get_backend
from launcher.config.request import Request
from launcher.errors import AccessError, ConfigError
from launcher.hosts import HERE
from launcher.lifecycle import cluster_index
from launcher.lifecycle.cluster_index import IndexEntry
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.runs import Found, in_order_of_runs
from launcher.staging.site_folder import SiteFolder, remote_roots
from launcher.state.folder_store import stores_in
from launcher.state.store import ClusterStore, SiteRoot
from launcher.util.progress import log


def find(
    site: str | Path | None,
    name: str | None,
    *,
    earlier: bool = False,
    choose: Callable[[list[Found]], list[Found]] | None = None,
    **place: str | bool | None,
) -> list[Found]:
    """The latest cluster of each name in each place, oldest first.

    With `earlier`, the runs that came before them are found too. `choose` narrows the result, and
    the site is asked if it leaves nothing. `place` holds `ssh`, `namespace` and `workspace`.
    """
    request = resolve_request(site, **place)
    explicit = request.explicit_options
    entries = [entry for entry in cluster_index.entries() if _matches(entry, request, bool(site))]
    found = [Found(each.open(), each) for each in entries if name in (None, each.plan.name)]
    skip_unreadable = earlier or not name
    if not isinstance(place.get("ssh"), str) and "namespace" not in explicit:
        found += _readable(_on_this_machine(request, bool(site), name, earlier), skip_unreadable)

    def chosen() -> list[Found]:
        runs = [each for each in in_order_of_runs(found) if earlier or each.is_latest]
        return choose(runs) if choose else runs

    # What this machine knows is enough, unless the user names a place or it knows nothing.
    known = chosen()
    names_a_place = site or place.get("ssh") or explicit & {"namespace", "workspace"}
    knows_nothing = not known if name or choose else not entries
    if not names_a_place and not knows_nothing:
        return known
    try:
        found += _readable(_at_the_site(request, entries, name, earlier), skip_unreadable)
    except AccessError as error:
        if not ((name or choose) and any(each.final for each in (known if choose else found))):
            raise
        log.warning("%s; this is what was last seen from here", error.message)
    return chosen()


def exactly_at(found: list[Found], request: Request, site_is_named: bool) -> list[Found]:
    """Leaves out the clusters of another site or workspace than the one that the user named."""
    if site_is_named:
        found = [each for each in found if is_at(each.store, request.site.name)]
    if "workspace" in request.explicit_options:
        found = [each for each in found if _workspace_of(each) == request.options.workspace]
    return found


def _workspace_of(found: Found) -> str | None:
    rules = found.store.plan.workspace
    return rules.name if rules else None


def roots_behind_ssh(request: Request) -> list[SiteRoot]:
    """The folders of the request's site that are reached with ssh."""
    entries = [entry for entry in cluster_index.entries() if _matches(entry, request, True)]
    return remote_roots(request, _roots_used_before(request, entries))


def _readable(stores: list[ClusterStore], skip_unreadable: bool) -> list[Found]:
    found = []
    for store in stores:
        try:
            get_backend(store.plan.backend)  # its plugin may have been uninstalled
        except (ConfigError, OSError) as error:
            if not skip_unreadable:
                raise
            log.warning("%s is left out: %s", store.location, error)
        else:
            found.append(Found(store))
    return found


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


def _on_this_machine(
    request: Request, site_is_named: bool, name: str | None, earlier: bool
) -> list[ClusterStore]:
    site = request.site
    own_root = None
    if not site.uses_workspace(HERE.environ):
        own_root = site.root()
    elif not request.host.ssh and HERE.has_program(request.caps.submit_program):
        own_root = SiteFolder.of(request).find()
    found: list[ClusterStore] = []
    if own_root:
        found += stores_in(SiteRoot(HERE, own_root), name, earlier)
    # Another root may belong to the same site, as a second workspace does.
    for root in cluster_index.local_roots():
        if root != own_root:
            stores = stores_in(SiteRoot(HERE, root), name, earlier)
            found += [store for store in stores if not site_is_named or is_at(store, site.name)]
    return found


def _at_the_site(
    request: Request, entries: list[IndexEntry], name: str | None, earlier: bool
) -> list[ClusterStore]:
    if request.caps.one_host and not entries:
        for option in ("ssh", "namespace"):
            if option in request.explicit_options and getattr(request.options, option):
                raise ConfigError(f"--{option} is for which site?", hint="add --site")
    backend = get_backend(request.site.backend)
    return list(backend.find(request, name, _roots_used_before(request, entries), earlier))


def _roots_used_before(request: Request, entries: list[IndexEntry]) -> list[SiteRoot]:
    of_site = [entry for entry in entries if entry.ssh and entry.plan.site == request.site.name]
    roots = (entry.open().site_root for entry in of_site)
    return [root for root in roots if root]


def is_at(store: ClusterStore, site: str) -> bool:
    """Whether the cluster was started at the site of this name."""
    try:
        return store.plan.site == site
    except (ConfigError, OSError):
        return False
