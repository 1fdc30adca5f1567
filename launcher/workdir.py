"""Where a command runs: in a folder that the site can see, or in a copy of one that it cannot."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.errors import ConfigError
from launcher.hosts import Host
from launcher.source import IN_PLACE, Source, site_path
from launcher.units import parse_size

if TYPE_CHECKING:
    from launcher.snapshot import Snapshot


@dataclass(frozen=True)
class Workdir:
    given: str
    host: Host
    snapshot: Snapshot | None

    @classmethod
    def of(cls, given: str | Path | None, source: Source) -> Workdir:
        """Refuses what can be refused without asking the site."""
        text, request = str(given or "."), source.request
        elsewhere = request.host.ssh or request.site.backend == "kuberay"
        if elsewhere and text.startswith(IN_PLACE):
            return cls(text, request.host, None)
        if not (folder := site_path(text)).is_dir():
            raise ConfigError(f"there is no working folder {folder}")
        if not elsewhere:
            return cls(str(folder), request.host, None)
        from launcher.snapshot import Snapshot

        limit = parse_size(str(request.site.snapshot_limit))
        snapshot = Snapshot(folder, limit, source.own_files)
        snapshot.names()
        return cls(text, request.host, snapshot)

    def in_place(self) -> Path | None:
        """The folder at the site, unless a snapshot will be taken."""
        if self.snapshot:
            return None
        folder = site_path(self.given, self.host)
        if self.host.ssh and self.host.shell('[ -d "$1" ]', folder).code:
            raise ConfigError(f"there is no working folder {folder} on {self.host.ssh}")
        return folder

    def send(self, root: Path) -> Path | None:
        return self.snapshot.send(self.host, root) if self.snapshot else None


def check_command(command: Sequence[str], setenv: Mapping[str, str]) -> None:
    if isinstance(command, str):
        raise ConfigError("the command must be a list of words, not one string")
    if any("\0" in word for word in (*command, *setenv.values())):
        raise ConfigError("a command or a variable cannot hold a NUL character")
    for variable in setenv:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ConfigError(f"{variable!r} cannot name a variable")
