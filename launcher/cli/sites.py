"""`sites`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from launcher.cli.common import json_option, print_json, print_table
from launcher.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from launcher.sites import Site


@click.command()
@click.argument("site", required=False)
@json_option
def sites(site: str | None, as_json: bool) -> None:
    """List the site profiles, or show one with its partitions."""
    from launcher.sites import load_site, site_names
    from launcher.util.progress import log

    if site:
        (print_json if as_json else _describe)(load_site(site))
        return
    profiles = []
    for name in site_names():
        try:
            profiles.append(load_site(name))
        except ConfigError as error:
            log.warning("%s", error)
    if as_json:
        print_json(profiles)
    else:
        rows = [(profile.name, profile.backend, profile.description) for profile in profiles]
        print_table(rows, ("SITE", "BACKEND", "DESCRIPTION"))


def _describe(site: Site) -> None:
    usual, in_pods = site.defaults, site.backend == "kuberay"
    facts = {
        "site": f"{site.name}: {site.description}",
        "backend": site.backend,
        "format": "oci" if in_pods else site.format,
        "login": site.login,
        "folder": f"in the workspace {site.workspace.name}"
        if site.uses_workspace(os.environ)
        else site.root(),
        "nodes": site.offline and "have no internet",
        "ramdisk": ", ".join(site.ramdisk),
        "disk": ", ".join(site.disk),
        "interface": site.interface,
        "modules": " ".join(site.modules),
        "defaults": site.backend != "local"
        and f"{usual.cpus} CPUs ({usual.cpus_per_gpu} a GPU), "
        f"{usual.memory_per_cpu} a CPU, {usual.time}",
    }
    hidden = ("folder", "ramdisk", "disk") if in_pods else ()
    print_table([fact for fact in facts.items() if fact[1] and fact[0] not in hidden])
    if rows := list(_sizes(site)):
        click.echo()
        print_table(rows, ("SIZE", "CPUS", "GPUS", "MEMORY", "PARTITION"))
    if site.partitions:
        click.echo()
        rows = [
            (
                name,
                part.cpus or "-",
                f"{part.max_memory_per_cpu} a CPU"
                if part.max_memory_per_cpu
                else part.memory or "-",
                f"{part.gpus} x {part.gpu_model or 'GPU'}" if part.gpus else "-",
                part.max_time or "-",
                "automatically" if part.automatic else "by name",
            )
            for name, part in site.partitions.items()
        ]
        print_table(rows, ("PARTITION", "CPUS", "MEMORY", "GPUS", "TIME", "CHOSEN"))


def _sizes(site: Site) -> Iterator[tuple[object, ...]]:
    """What each comes to for one node. One that this site cannot give is left out."""
    from contextlib import suppress

    from launcher.backends import get_backend
    from launcher.lifecycle.request import of_size
    from launcher.util.units import show_size

    for name in site.sizes:
        with suppress(RequestError):
            got = get_backend(str(site.backend)).size(of_size(site, name), True)
            yield name, got.cpus, got.gpus or "-", show_size(got.memory), got.partition or "-"


COMMANDS = (sites,)
