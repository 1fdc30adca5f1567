"""Takes a cluster's inputs from their sources to a site, whatever kind each is."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from launcher.config.options import IN_PLACE
from launcher.config.plan import Input
from launcher.errors import AccessError, ClusterError, ConfigError
from launcher.hosts import Host
from launcher.inputs import hub, upload
from launcher.inputs.memory import Memory
from launcher.inputs.scanning import InputFiles, Scan
from launcher.inputs.site_store import SiteStore
from launcher.inputs.sources import is_on_this_machine, real_path
from launcher.util import paths

_MEASURE = 'du -sLb "$1" | cut -f1; du -sL --inodes "$1" | cut -f1'


@dataclass(frozen=True)
class Inputs:
    """An input in `planned` that has been delivered before is one of `held_by`.

    A `cluster` follows the changes of those on this machine. A `run` needs the same bytes again.
    """

    planned: Sequence[Input] = ()
    cache: Path = field(default_factory=Path)
    secret_files: Sequence[Path] = ()
    held_by: Literal["cluster", "run"] = "run"

    def require_present(self) -> None:
        """Makes the checks that take no time."""
        for item in filter(self._is_read, self.planned):
            if is_on_this_machine(item.source):
                self._files_here(item)

    @cached_property
    def scans(self) -> dict[str, Scan]:
        """Fetches and looks at each input that is to be sent as it is now."""
        wanted = filter(self._is_read, self.planned)
        return {item.name: Scan(self._files_of(item)) for item in wanted}

    def measured(self) -> list[Input]:
        """Returns the inputs with their sizes, but for that of a new path at the site."""
        return [self._with_size(item) for item in self.planned]

    def deliver(self, store: SiteStore) -> tuple[Input, ...]:
        """Returns the inputs as the site has them, once it does."""
        try:
            return tuple(self._deliver(item, store) for item in self.measured())
        except OSError as error:
            hint = "`launcher gc` and `launcher rm` make room; what has arrived is not sent twice"
            message = f"the inputs could not be sent to {store.title}"
            raise ClusterError(message, detail=str(error), hint=hint) from None

    def replace_cleared(self, delivered: Sequence[Input], store: SiteStore) -> None:
        """Sends again what `gc` has taken just before a cluster's folder could protect it."""
        for item in delivered:
            if not item.path and store.lacks(item.sha256):
                self._send_again(item, store)

    def _is_read(self, item: Input) -> bool:
        if not item.sha256:
            return not item.source.startswith(IN_PLACE)
        return self.held_by == "cluster" and is_on_this_machine(item.source)

    def _with_size(self, item: Input) -> Input:
        scan = self.scans.get(item.name)
        if not scan:
            return item
        commit = Path(scan.files.top).name if item.hub_folder else ""
        return replace(item, size=scan.size, files=scan.count, commit=commit)

    def _deliver(self, item: Input, store: SiteStore) -> Input:
        scan = self.scans.get(item.name)
        if scan:
            memory = self._memory(scan, store)
            if item.sha256 and item.sha256 == memory.known_hash(scan):
                return item
            return replace(item, sha256=self._send(scan, store))
        if item.sha256 and self.held_by == "cluster":
            return item
        if item.source.startswith(IN_PLACE):
            return _found_at_site(item, store)
        if not (store.is_whole(item.sha256) or upload.restore(item.sha256, store)):
            self._send_again(item, store)
        return item

    def _send(self, scan: Scan, store: SiteStore) -> str:
        is_here = isinstance(store.shell, Host) and not store.shell.ssh
        if is_here and store.root.resolve().is_relative_to(scan.files.top):
            message = f"the input {scan.files.top} has all of {store.root} in it"
            raise ConfigError(message, hint=f"a folder within it, or {IN_PLACE}PATH")
        return upload.send(scan, store, self._memory(scan, store))

    def _send_again(self, item: Input, store: SiteStore) -> None:
        reason = "it has other files now"
        try:
            scan = Scan(self._files_of(item))
            is_alike = (scan.size, scan.count) == (item.size, item.files)
            if is_alike and self._send(scan, store) == item.sha256:
                return
        except ConfigError as error:
            reason = error.message
        except AccessError as error:
            if not item.hub_folder:
                raise
            reason = error.message
        raise ClusterError(
            f"{store.title} no longer has the input {item.name} as that run had it",
            detail=f"it cannot be sent again from {item.source}: {reason}",
            hint=f"--{'local-' if item.is_local else ''}input, to run with other data",
        )

    def _memory(self, scan: Scan, store: SiteStore) -> Memory:
        return Memory(self.cache, f"{store.title}:{store.root}", scan.files)

    def _files_of(self, item: Input) -> InputFiles:
        if not item.hub_folder:
            return self._files_here(item)
        folder = hub.Repository.parse(item.source).fetch(item.commit)
        return InputFiles(str(folder), item.name, follows_links=True)

    def _files_here(self, item: Input) -> InputFiles:
        if self.held_by == "cluster" and item.sha256 and not os.path.exists(item.source):
            hint = "--no-sync, to go on with the copy that the cluster has"
            raise ConfigError(f"the cluster's input {item.source} is gone from here", hint=hint)
        path = real_path(item, [self.cache], self.secret_files)
        return InputFiles(str(path), item.name, self.secret_files)


def in_pod(item: Input) -> Input:
    """Returns a site:PATH as pods have it. Nothing else can see whether it is there."""
    path = item.source.removeprefix(IN_PLACE)
    if not path.startswith("/"):
        raise ConfigError(f"in a pod, {item.source} needs to be a whole path")
    return _at(item, path)


def _at(item: Input, path: str | Path) -> Input:
    """Its hash only tells one copy on a node from the next, since its files are not read."""
    return replace(item, path=str(path), sha256=secrets.token_hex(32))


def _found_at_site(item: Input, store: SiteStore) -> Input:
    host = store.shell
    if not isinstance(host, Host):
        return in_pod(item)
    text = item.path or item.source.removeprefix(IN_PLACE)
    start = paths.home(host.environ) if host.ssh else Path.cwd()
    path = start / paths.expand_user(text, host.environ)
    if host.shell('[ -r "$1" ]', path).code:
        raise ConfigError(f"there is no input {path} that you can read on {store.title}")
    if not item.is_local:
        return _at(item, path)
    size, files = map(int, host.check_output(_MEASURE, path).split())
    return replace(_at(item, path), size=size, files=files)
