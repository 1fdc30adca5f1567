"""The folder at a site that holds its artifacts and clusters: in scratch space or a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from launcher.config.request import Request
from launcher.errors import ConfigError, RequestError
from launcher.hosts import HERE, Host
from launcher.sites import Site
from launcher.sites.model import WorkspaceRules
from launcher.staging import workspaces
from launcher.state.store import SiteRoot
from launcher.util import paths

# The prefix of a path that is at the site already, as in --artifact site:PATH.
IN_PLACE = "site:"
_INSIDE_WORKSPACE = "launcher"


@dataclass(frozen=True)
class SiteFolder:
    site: Site
    host: Host
    rules: WorkspaceRules

    @classmethod
    def of(cls, request: Request) -> SiteFolder:
        rules = request.site.workspace
        if request.options.workspace and rules.name:
            rules = replace(rules, name=request.options.workspace)
        elif "workspace" in request.explicit_options:
            raise RequestError(f"{request.site.name} has no workspaces", hint="leave it out")
        return cls(request.site, request.host, rules)

    @property
    def in_workspace(self) -> bool:
        return self.site.uses_workspace(self.host.environ)

    def find(self) -> Path | None:
        """Where it is or would be. None if that takes a workspace which is not there yet."""
        if not self.in_workspace:
            return self.site.root(self.host.environ)
        roots = [path / _INSIDE_WORKSPACE for path in workspaces.find(self.host, self.rules)]
        # The name can exist on several file systems: stay with the one that we have used.
        used = (root for root in roots if self.host.glob(root.parent, root.name))
        return next(used, roots[0]) if len(roots) > 1 else next(iter(roots), None)

    def make(self, walltime: int | None = None) -> Path:
        root = self.find() or workspaces.allocate(self.host, self.rules) / _INSIDE_WORKSPACE
        try:
            self.host.check_output('mkdir -p -m 700 "$1"; mkdir -p "$1/data"', root)
        except OSError as error:
            raise ConfigError(
                f"cannot make {root}: {str(error).rpartition(': ')[2]}",
                hint="name a folder of yours as `scratch` in a profile that extends "
                + self.site.name,
            ) from None
        if self.in_workspace:
            workspace = workspaces.describe(self.host, self.rules, root.parent)
            workspaces.announce(workspace, self.rules, walltime or 0)
        return root

    def dry_run_path(self) -> Path:
        """For --dry-run, which asks nobody: what only the site knows stays a name."""
        environ = {"HOME": "/$HOME", "USER": "$USER"} if self.host.ssh else HERE.environ
        if self.site.uses_workspace(environ):
            return Path(f"/$WORKSPACE/{_INSIDE_WORKSPACE}")
        return self.site.root(environ)

    def cache(self) -> Path:
        """For what this machine downloads and builds."""
        here = not self.host.ssh and self.in_workspace and HERE.has_program(self.rules.find[0])
        return paths.cache_dir(root) if here and (root := self.find()) else self.site.cache()


def cache_for(request: Request) -> Path:
    return SiteFolder.of(request).cache()


def remote_roots(request: Request, used_before: Sequence[SiteRoot]) -> list[SiteRoot]:
    """The site's folders that are behind ssh.

    Those that this machine has `used_before` replace the profile's, unless ssh is asked for.
    """
    ssh = request.options.ssh
    roots = []
    if request.host.ssh and (ssh or not used_before):
        path = SiteFolder.of(request).find()
        if path:
            roots.append(SiteRoot(request.host, path))
    if not request.caps.one_host:
        roots += [root for root in used_before if ssh in (None, root.host.ssh)]
    return list(dict.fromkeys(roots))
