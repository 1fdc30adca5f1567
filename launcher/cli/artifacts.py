"""The commands that act on built artifacts: `inspect`, `push` and `release`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from launcher.cli.common import (
    json_option,
    place_options,
    print_json,
    print_table,
    selection_options,
    site_option,
    workspace_option,
)
from launcher.errors import ArtifactError


@click.command()
@click.argument("artifact")
@click.option("--packages", is_flag=True, help="List its packages instead.")
@place_options
@json_option
def inspect(artifact: str, packages: bool, as_json: bool, **place: Any) -> None:
    """Check an artifact's hash, and show what it holds. ARTIFACT is a file, site:PATH or a URL."""
    from launcher.build.formats.oci_archive import OciArchive
    from launcher.lifecycle.request import resolve_request
    from launcher.staging.environment import open_given
    from launcher.util.units import show_size

    opened = open_given(artifact, resolve_request(**place))
    found = opened.manifest
    if as_json:
        print_json(found.packages if packages else found)
        return
    if packages:
        rows = [(package.name, package.version, package.source) for package in found.packages]
        print_table(rows, ("PACKAGE", "VERSION", "FROM"))
        return
    facts = {
        "name": found.name,
        "format": found.format,
        "sha256": found.sha256,
        "image digest": found.image_digest,
        "size": show_size(found.size),
        "unpacked": found.unpacked_size and show_size(found.unpacked_size),
        "Python": found.python,
        "Ray": found.ray,
        "CUDA": found.cuda,
        "glibc": found.glibc,
        "packages": len(found.packages),
        "lock": found.lock,
    }
    print_table([fact for fact in facts.items() if fact[1]])
    if found.format == "oci" and opened.path.exists():
        archive = OciArchive(opened.path)
        steps = [step for step in archive.config.get("history", []) if not step.get("empty_layer")]
        names = [step.get("created_by", "")[:60] for step in steps] + [""] * len(archive.blobs)
        layers = zip(archive.manifest["layers"], names, strict=False)
        click.echo()
        print_table(
            [(layer["digest"][7:19], show_size(layer["size"]), name) for layer, name in layers],
            ("LAYER", "SIZE", "CONTENTS"),
        )


@click.command()
@click.argument("artifact", required=False)
@click.option("--image", metavar="REF", help="Push to this name in a registry.")
@workspace_option
@place_options
@json_option
def push(artifact: str | None, image: str | None, as_json: bool, **place: Any) -> None:
    """Push an image to a registry and print the digest to pin, or copy an artifact to a site.

    ARTIFACT may be left out for --image when dist/ holds one image.
    """
    from launcher.lifecycle.request import resolve_request
    from launcher.publish import registry
    from launcher.publish.reference import Reference
    from launcher.staging.artifacts import copy_to_site
    from launcher.staging.environment import open_given
    from launcher.staging.site_folder import IN_PLACE, SiteFolder

    if bool(image) == bool(place["site"]) or not (image or artifact):
        raise click.UsageError("give [ARTIFACT] --image REF, or ARTIFACT --site SITE")
    reference = Reference.parse(image) if image else None
    request = resolve_request(**place)
    opened = open_given((artifact or _only_image()).removeprefix(IN_PLACE), request)
    if not reference:
        host, folder = request.require_login_node(), SiteFolder.of(request)
        copy = copy_to_site(opened, host, folder.make(), folder.cache())
        result = {"artifact": f"{IN_PLACE}{copy.path}"}
    elif opened.manifest.format == "oci":
        result = {"image": registry.push(opened.path, reference)}
    else:
        raise ArtifactError(f"{artifact} is not an OCI image", hint="launcher build --format oci")
    if as_json:
        print_json(result)
    else:
        click.echo(result.popitem()[1])


@click.command()
@click.argument("envs", nargs=-1, metavar="[ENV]...")
@click.option("--output", type=Path, default="dist/release", metavar="DIR", help="[dist/release]")
@click.option(
    "--part-size", default="2000M", metavar="SIZE", help="Split larger files, for GitHub. [2000M]"
)
@selection_options
@site_option
def release(envs: tuple[str, ...], output: Path, part_size: str, **options: Any) -> None:
    """Build every format from a fresh lock, with manifests, an SBOM and SHA256SUMS."""
    from launcher.lifecycle.request import resolve_request
    from launcher.publish.release import write_release
    from launcher.staging.environment import find_environment
    from launcher.staging.site_folder import cache_for
    from launcher.util.units import MIB, parse_size

    if parse_size(part_size) < MIB:
        raise click.UsageError("--part-size must be at least 1M")
    request = resolve_request(**options)
    specs = [find_environment(request, "ray-cpu", env).spec for env in envs or [None]]
    write_release(specs, output.resolve(), parse_size(part_size), cache_for(request))
    click.echo(output)


def _only_image() -> str:
    found = sorted(map(str, Path("dist").glob("*.oci.tar")))
    if len(found) != 1:
        hint = f"name one: {', '.join(found)}" if found else "launcher build --format oci"
        raise ArtifactError(f"dist/ holds {len(found)} images", hint=hint)
    return found[0]


COMMANDS = (inspect, push, release)
