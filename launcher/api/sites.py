"""`list_sites` and `describe_site`: the site profiles, and what each can give."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from launcher.api.signatures import takes_options
from launcher.backends.registry import backend_for, get_backend, load_site, site_names
from launcher.config.keywords import SetupOptions
from launcher.config.plan import Resources
from launcher.errors import ConfigError, RequestError
from launcher.lifecycle.request import of_size, resolve_request
from launcher.util.progress import log

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SiteDescription(msgspec.Struct, frozen=True):
    """A site's profile, and what follows from it.

    Attributes:
        profile: The keys of its profile, with those of the profiles that it extends.
        format: The format of artifact that its nodes run by default.
        folder: Where its artifacts and clusters are kept. It is empty if it has no such folder.
        uses_defaults: Whether the profile's `defaults` apply. This machine goes by its own size.
        sizes: What each named size comes to for one node, of those that the site can give.
    """

    profile: dict[str, Any]
    format: str
    folder: str
    uses_defaults: bool
    sizes: dict[str, Resources]


def list_sites() -> list[dict[str, Any]]:
    """Lists the sites that are known by name. A profile that cannot be read gets a warning.

    Returns:
        The keys of each site's profile, as `launcher sites --json` prints them.
    """
    profiles = []
    for name in site_names():
        try:
            profiles.append(msgspec.to_builtins(load_site(name)))
        except ConfigError as error:
            log.warning("%s", error)
    return profiles


def describe_site(site: str | Path) -> SiteDescription:
    """Describes one site, without contacting it.

    Args:
        site: The name of a site, or the path to its profile.

    Raises:
        ConfigError: There is no such profile, or it has a mistake.
    """
    profile = load_site(site)
    backend = get_backend(profile.backend)
    caps = backend.caps
    sizes = {}
    for name in profile.sizes:
        with suppress(RequestError):
            sizes[name] = backend.resolve_resources(of_size(profile, name), dry_run=True)
    if not caps.shared_files:
        folder = ""
    elif profile.uses_workspace(os.environ):
        folder = f"in the workspace {profile.workspace.name}"
    else:
        folder = str(profile.root())
    return SiteDescription(
        profile=msgspec.to_builtins(profile),
        format=profile.format if profile.format in caps.formats else caps.formats[0],
        folder=folder,
        uses_defaults=not caps.one_host,
        sizes=sizes,
    )


@takes_options(SetupOptions)
def site_setup(*, site: str | Path | None = None, **options: Unpack[SetupOptions]) -> str:
    """Returns what a namespace's admin must apply once, so that users with `edit` can run `up`.

    Args:
        **options: Which namespace: `namespace` and `context`.

    Returns:
        A service account, a Role and a RoleBinding, as YAML.

    Raises:
        ConfigError: The site needs no such setup, or an option is not valid.
    """
    request = resolve_request(site, **options)
    return backend_for(request).admin_setup(request)
