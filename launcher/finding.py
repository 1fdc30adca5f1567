"""Finds clusters, logging in only where that cannot be helped."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from launcher import bookmarks, settings
from launcher.errors import ConfigError
from launcher.hosts import HERE, Host, host_at
from launcher.progress import log
from launcher.record import Record, records_in
from launcher.site_folder import SiteFolder
from launcher.status import Status


@dataclass(frozen=True)
class Found:
    record: Record
    final: Status | None = None  # its last status, if this machine has seen it end


def find(site: str | Path | None, ssh: str | bool | None, name: str | None = None) -> list[Found]:
    """The latest cluster of each name in each site's folder, oldest first."""
    request = settings.gather(site, ssh=ssh)
    marks = [
        mark
        for mark in bookmarks.bookmarks()
        if (not site or mark.plan.site == request.site.name) and ssh in (None, True, mark.ssh)
    ]
    found = [Found(mark.record(), mark.final) for mark in marks if name in (None, mark.plan.name)]
    # A name that we know is enough. Otherwise another machine may have started it.
    if not (name and found):
        for host, root in _places(request, bool(site), marks):
            found += map(Found, records_in(host, root, name))
    elif not site and not isinstance(ssh, str):
        found += [
            Found(r) for root in bookmarks.known_roots() for r in records_in(HERE, root, name)
        ]

    readable = []
    for each in found:
        try:
            readable.append((each.record.plan.created, each))
        except ConfigError as error:
            if name:
                raise
            log.warning("%s", error)
    by_job = {each.record.plan.job_name: (when, each) for when, each in reversed(readable)}
    in_order = [each for _, each in sorted(by_job.values(), key=lambda entry: entry[0])]
    latest = {(each.record.host.ssh, each.record.folder.parent): each for each in in_order}
    return [each for each in in_order if each in latest.values()]


def _places(
    request: settings.Request, site_named: bool, marks: list[bookmarks.Bookmark]
) -> list[tuple[Host, Path]]:
    site, ssh = request.site, request.options.ssh
    places: list[tuple[Host, Path | None]] = []
    if not (isinstance(ssh, str) and "ssh" in request.insisted):
        places += [] if site.uses_workspace(HERE.environ) else [(HERE, site.root())]
        places += [] if site_named else [(HERE, root) for root in bookmarks.known_roots()]
    elif site.backend == "local":
        if site_named or not marks:
            raise ConfigError(f"which site is {ssh}?", hint="add --site")
        return []

    if not request.host.ssh and (site.backend == "local" or HERE.has_program(site.submitter)):
        places.append((HERE, SiteFolder.of(request).find()))
    elif site_named and marks and not ssh:
        # The host that was used for this site before, rather than the profile's.
        places += [(host_at(mark.ssh), Path(mark.folder).parents[2]) for mark in marks]
    elif request.host.ssh and (site_named or not marks):
        places.append((request.host, SiteFolder.of(request).find()))
    return [(host, root) for host, root in dict.fromkeys(places) if root]
