"""Lists names from this machine's own files, quickly enough for a shell's completion.

Nothing here logs in, asks a scheduler or loads the Kubernetes client.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.backends import registry
from launcher.errors import ConfigError
from launcher.hosts import HERE
from launcher.lifecycle import cluster_index
from launcher.lifecycle.discover import is_at
from launcher.lifecycle.request import chosen_site
from launcher.state.folder_store import stores_in
from launcher.state.store import SiteRoot


class _Run(NamedTuple):
    name: str
    number: int  # 0 if it is not known


def site_names() -> list[str]:
    """Lists the names that `site` accepts."""
    return registry.site_names()


def size_names(site: str | Path | None = None) -> list[str]:
    """Lists the names that `size` accepts at a site, without contacting it.

    Args:
        site: The name of a site, or the path to its profile. Default: the one in the settings.
    """
    return list(registry.load_site(site or chosen_site()).sizes)


def cluster_names(
    site: str | Path | None = None, *, live: bool = False, runs: bool = False
) -> list[str]:
    """Lists the names of the clusters that this machine knows of, without contacting any site.

    Args:
        site: The site whose clusters to list. Default: every site.
        live: Whether to leave out those that have been seen to end.
        runs: Whether to list each run as `NAME/N`, in place of the names.
    """
    site_name = registry.load_site(site).name if site else ""
    found = sorted({*_in_the_index(site_name, live), *_in_folders(site_name, live, runs)})
    if runs:
        return [f"{run.name}/{run.number}" for run in found if run.number]
    return list(dict.fromkeys(run.name for run in found))


def _in_the_index(site: str, live: bool) -> Iterator[_Run]:
    for entry in cluster_index.entries():
        if site in ("", entry.plan.site) and not (live and entry.final):
            # An earlier release saved no number, but a cluster's folder is named by it.
            yield _Run(entry.plan.name, entry.open().run_number if entry.ssh else entry.run)


def _in_folders(site: str, live: bool, earlier: bool) -> Iterator[_Run]:
    roots = set(cluster_index.local_roots())
    with suppress(ConfigError):
        profile = registry.load_site(site or chosen_site())
        if not profile.uses_workspace(HERE.environ):
            roots.add(profile.root())
    for root in roots:
        for store in stores_in(SiteRoot(HERE, root), earlier=earlier):
            if live and HERE.glob(store.folder, "attempts/*/ended.json"):
                continue
            if not site or is_at(store, site):
                yield _Run(store.folder.parent.name, store.run_number)
