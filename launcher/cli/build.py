"""`lock` and `build`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from launcher.cli.common import (
    build_on_option,
    json_option,
    one_of,
    place_options,
    print_json,
    selection_options,
    site_option,
)

if TYPE_CHECKING:
    from launcher.build.artifact import Artifact
    from launcher.build.spec.environment import Spec
    from launcher.config.request import Request


@click.command()
@click.argument("env", required=False)
@click.option("--check", is_flag=True, help="Change nothing; fail if the lock is missing or stale.")
@click.option("--upgrade", is_flag=True, help="Take the newest versions that the spec allows.")
@selection_options
@site_option
def lock(check: bool, upgrade: bool, **options: Any) -> None:
    """Pin every package of an environment to one file and its hash.

    ENV is an environment.yaml, pyproject.toml, pixi.toml, pylock.toml or requirements.txt, a
    script with metadata, or a folder that holds one. By default, it is this folder.
    """
    from launcher.build.lock import locking, ray_needs
    from launcher.lifecycle.request import resolve_request
    from launcher.staging.site_folder import cache_for
    from launcher.util.progress import log

    if check and upgrade:
        raise click.UsageError("give --check or --upgrade, not both")
    request = resolve_request(**options)
    spec = _found(request, default=None)
    if check:
        locked = locking.checked_lock(spec)
    else:
        locked = locking.ensure_lock(spec, cache_for(request), upgrade=upgrade)
    ray_needs.warn_if_unsupported(locked.ray, spec)
    locking.warn_if_tokenless(locked.ray)
    versions = {"Python": locked.python, "Ray": locked.ray, "CUDA": locked.cuda}
    facts = [f"{name} {version}" for name, version in versions.items() if version]
    log.info(", ".join([f"{len(locked.conda)} conda and {len(locked.pip)} pip packages", *facts]))
    click.echo(spec.lock_path)


@click.command()
@click.argument("env", required=False)
@click.option(
    "--format",
    "formats",
    type=one_of("pack", "sif", "oci"),
    multiple=True,
    help="A tarball, an Apptainer image or a Docker image; may be repeated. [pack]",
)
@click.option(
    "--prefix", metavar="PATH", help="Pack the conda environment that is installed there instead."
)
@click.option("--load", is_flag=True, help="Load the oci image into Docker or podman, if one runs.")
@click.option("--output", type=Path, default="dist", metavar="DIR", help="Where to put it. [dist]")
@selection_options
@build_on_option
@place_options
@json_option
def build(
    env: str | None,
    formats: tuple[str, ...],
    load: bool,
    output: Path,
    as_json: bool,
    prefix: str | None = None,
    **place: Any,
) -> None:
    """Build an environment into an artifact, locking it first if need be.

    ENV is as for `lock`, or a shipped name. By default, it is the project here, or else ray-cpu.
    """
    import msgspec

    from launcher.lifecycle.request import resolve_request
    from launcher.staging.environment import SELECTING
    from launcher.util.progress import log

    if prefix is not None and (env or not prefix):
        raise click.UsageError(
            "give ENV or --prefix PATH, not both" if env else "--prefix is empty"
        )
    request = resolve_request(env=env, **place)
    formats = (*formats, "oci") if load else formats or ("pack",)
    if prefix and request.explicit_options.intersection(SELECTING):
        raise click.UsageError("--prefix packs what is installed, so there is nothing to choose")
    if prefix and place.get("build_on") == "site":
        raise click.UsageError("--prefix packs an environment of this machine; run it at the site")
    if prefix:
        built = _from_prefix(request, prefix, formats, output)
    else:
        built = _from_spec(request, formats, output)
    artifacts = {artifact.manifest.format: artifact for artifact in built}
    if load:
        from launcher.publish.engine import load_image

        archive = artifacts["oci"].path
        if tag := load_image(archive):
            log.info("The engine has the image as %s", tag)
        else:
            log.info("No Docker or podman engine answers, so the image is only in %s", archive)
    if as_json:
        print_json(
            [{"path": str(a.path), **msgspec.to_builtins(a.manifest)} for a in artifacts.values()]
        )
    else:
        click.echo("\n".join(str(artifact.path) for artifact in artifacts.values()))


def _found(request: Request, default: str | None) -> Spec:
    from launcher.staging.environment import find_environment
    from launcher.util.progress import log

    found = find_environment(request, default)
    if found.passed_over or found.spec.kind != "conda":
        log.info("Using %s", found.description)
    return found.spec


def _from_spec(request: Request, formats: tuple[str, ...], output: Path) -> list[Artifact]:
    from launcher.build import builder
    from launcher.build.lock import locking, ray_needs
    from launcher.staging.environment import builds_on_site
    from launcher.staging.site_folder import cache_for

    on_site, cache = builds_on_site(request), cache_for(request)
    spec = _found(request, default="ray-cpu")
    output.mkdir(parents=True, exist_ok=True)
    locked = locking.ensure_lock(spec, cache)
    ray_needs.warn_if_unsupported(locked.ray, spec)
    locking.warn_if_tokenless(locked.ray)
    if on_site:
        from launcher.staging.remote_build import build_and_fetch

        return [build_and_fetch(request, spec, locked, format, output) for format in formats]
    built = builder.build_all(spec, locked, formats, cache)
    return [artifact.copy_to(output / artifact.path.name, cache) for artifact in built]


def _from_prefix(
    request: Request, prefix: str, formats: tuple[str, ...], output: Path
) -> list[Artifact]:
    from launcher.build.lock import locking, ray_needs
    from launcher.build.tree.from_prefix import build_prefix
    from launcher.staging.site_folder import cache_for
    from launcher.util import paths

    output.mkdir(parents=True, exist_ok=True)
    folder = Path(os.path.abspath(paths.expand_user(prefix)))
    built = build_prefix(folder, formats, output, cache_for(request))
    ray_needs.warn_if_unsupported(built[0].manifest.ray)
    locking.warn_if_tokenless(built[0].manifest.ray)
    return built


COMMANDS = (lock, build)
