"""`lock` and `build`."""

from __future__ import annotations

from pathlib import Path

import click

from launcher.cli.common import json_option, print_json, site_option


@click.command()
@click.argument("env", required=False)
@click.option("--check", is_flag=True, help="Change nothing; fail if the lock is missing or stale.")
@click.option("--upgrade", is_flag=True, help="Take the newest versions that the spec allows.")
@site_option
def lock(env: str | None, check: bool, upgrade: bool, site: str | None) -> None:
    """Pin every package of an environment to one file and its hash.

    ENV is a shipped name, a folder or a YAML file; by default ./environment.yaml.
    """
    from launcher import settings
    from launcher.build import locking
    from launcher.build.spec import find_spec, read_spec
    from launcher.progress import log

    if check and upgrade:
        raise click.UsageError("give --check or --upgrade, not both")
    request = settings.gather(site, env=env)
    spec = read_spec(find_spec(request.options.env))
    if check:
        locked = locking.checked_lock(spec)
    else:
        locked = locking.ensure_lock(spec, request.site.cache(), upgrade=upgrade)
    locking.warn_if_tokenless(locked.ray)
    versions = {"Python": locked.python, "Ray": locked.ray, "CUDA": locked.cuda}
    facts = [f"{name} {version}" for name, version in versions.items() if version]
    log.info(", ".join([f"{len(locked.conda)} conda and {len(locked.pip)} pip packages", *facts]))
    click.echo(spec.lock_path)


@click.command()
@click.argument("env", required=False)
@click.option("--format", "formats", type=click.Choice(["pack"]), multiple=True, help="[pack]")
@click.option("--output", type=Path, default="dist", metavar="DIR", help="Where to put it. [dist]")
@site_option
@json_option
def build(
    env: str | None, formats: tuple[str, ...], output: Path, site: str | None, as_json: bool
) -> None:
    """Build an environment into an artifact, locking it first if need be.

    ENV is a shipped name, a folder or a YAML file; by default ./environment.yaml, else ray-cpu.
    """
    import msgspec

    from launcher import settings
    from launcher.build import builder, locking
    from launcher.build.spec import find_spec, read_spec

    builder.require_build_host()
    request = settings.gather(site, env=env)
    cache = request.site.cache()
    spec = read_spec(find_spec(request.options.env))
    output.mkdir(parents=True, exist_ok=True)
    locked = locking.ensure_lock(spec, cache)
    locking.warn_if_tokenless(locked.ray)
    cached = builder.build(spec, locked, cache)
    artifact = cached.copy_to(output / cached.path.name, cache)
    if as_json:
        print_json([{"path": str(artifact.path), **msgspec.to_builtins(artifact.manifest)}])
    else:
        click.echo(artifact.path)


COMMANDS = (lock, build)
