"""What the user asked for, and where."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from functools import cached_property

from launcher.config.options import Options
from launcher.errors import ConfigError
from launcher.hosts import Host, host_at
from launcher.sites import Site
from launcher.sites.model import Size


@dataclass(frozen=True)
class Request:
    site: Site
    options: Options
    # A backend refuses these if it cannot honour them. A standing setting it passes over.
    explicit_options: frozenset[str]

    @property
    def size(self) -> Size:
        return self.site.sizes[self.options.size] if self.options.size else Size()

    @cached_property
    def host(self) -> Host:
        """Where the scheduler is called. Nothing is contacted yet."""
        site, ssh = self.site, self.options.ssh
        if not site.submitter or ssh is False:
            return host_at("")
        if site.job_around_us() and "ssh" not in self.explicit_options:
            return host_at("")
        if ssh is True and not site.login:
            raise ConfigError(f"the profile of {site.name} names no `login`", hint="--ssh HOST")
        if ssh is None and shutil.which(site.submitter):
            return host_at("")
        return host_at(ssh if isinstance(ssh, str) else site.login)

    def require_login_node(self) -> Host:
        if self.site.backend == "kuberay":
            hint = "`launcher exec` runs a command in a cluster, and `push --image` sends an image"
            raise ConfigError(f"{self.site.name} has no login node or folder", hint=hint)
        return self.require_host()

    def require_host(self) -> Host:
        """As `host`, for work that cannot quietly be done here instead."""
        if not self.site.submitter and self.options.ssh and "ssh" in self.explicit_options:
            raise ConfigError(f"the site {self.site.name} has no login host", hint="add --site")
        return self.host
