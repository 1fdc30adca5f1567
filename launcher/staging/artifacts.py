"""Artifacts at a site: putting one there, and checking one that is there already."""

from __future__ import annotations

import os
import re
from pathlib import Path

from launcher.build.artifact import (
    CONTENTS_NAME,
    MANIFEST_VERSION,
    Artifact,
    Contents,
    Manifest,
    check_against,
    manifest_path,
)
from launcher.build.formats import inspect, inspect_pack, sif_format
from launcher.build.formats.tarball import in_pages
from launcher.errors import ArtifactError
from launcher.hosts import Host, transfer
from launcher.sites import Site
from launcher.util import paths
from launcher.util.files import encode_json, parse_versioned, read_versioned, write_json
from launcher.util.progress import log, step
from launcher.util.units import MIB

_FIND_APPTAINER = "program=$(type -P apptainer || type -P singularity) || exit"
_LIST = """
set -o pipefail; work=$(mktemp -d) || exit; trap 'rm -rf "$work"' EXIT
decompress=("$2" -dc); [ "$2" != none ] || decompress=(cat)
cut_unpacker "$1" "$work/tar" && [ -f "$work/tar" ] && tar -xf "$work/tar" -C "$work" &&
  decompress[0]=$work/bin/zstd
"${decompress[@]}" <"$1" | LC_ALL=C tar -tv --numeric-owner --full-time
"""


def copy_to_site(artifact: Artifact, host: Host, root: Path, cache: Path) -> Artifact:
    """The nodes read our own copy, so rebuilding or moving the original harms no queued job."""
    target = root / "artifacts" / artifact.manifest.sha256
    if not host.ssh:
        return artifact.copy_to(target, cache)
    transfer.upload(host, artifact.path, target, cache)
    host.write(manifest_path(target), encode_json(artifact.manifest))
    return Artifact(target, artifact.manifest)


def open_at_site(host: Host, path: Path, cache: Path) -> Artifact:
    """As `open_artifact`, for a file behind ssh. It is read there, not downloaded."""
    shown = f"{host.ssh}:{path}"
    if not (sha256 := transfer.sha256_at(host, path, cache)):
        raise ArtifactError(f"there is no artifact at {shown}")
    size = int(host.check_output('stat -Lc %s "$1"', path))
    if text := host.read(manifest_path(path))[0]:
        manifest = parse_versioned(text, f"{shown}.json", Manifest, MANIFEST_VERSION)
        check_against(manifest, shown, size, lambda: sha256)
        return Artifact(path, manifest)

    known = inspect.memo(sha256, cache)
    if known.exists():
        return Artifact(path, read_versioned(known, Manifest, MANIFEST_VERSION, f"delete {known}"))
    with step(f"Reading {shown}"):
        manifest = _survey(host, path, size).stamped(sha256, size)
    if manifest.ray:
        write_json(known, manifest)
    return Artifact(path, manifest)


def has_apptainer(host: Host, site: Site) -> bool:
    return not host.shell(f"{site.load_modules_command()}\n{_FIND_APPTAINER}").code


def look_inside(artifact: Artifact, name: str, host: Host, site: Site) -> Contents:
    """For a user's own SIF, when only the site has an Apptainer to run it with."""
    script = f"""{site.load_modules_command()}\n{_FIND_APPTAINER}
work=$(mktemp -d) || exit; trap 'rm -rf "$work"' EXIT
APPTAINER_CONFIGDIR=$work "$program" exec --cleanenv --contain --pwd / "$@" """
    done = host.shell(script, artifact.path, *inspect.LIST_PACKAGES)
    if not done.code:
        return inspect.from_listed_packages(Path(name), done.text)
    if re.search(r"python: (command )?not found", done.stderr):
        raise ArtifactError(f"{name} has no Python on its PATH", detail=done.complaint)
    log.warning("%s was not checked for Ray: no Apptainer can run it before the job does", name)
    return artifact.manifest


def _survey(host: Host, path: Path, size: int) -> Contents:
    start = host.read_from(path, 0, MIB)
    if sif_format.is_sif(start):
        for item in sif_format.parse_objects(path, start, size):
            if item.name == CONTENTS_NAME:
                return inspect.embedded(path, host.read_from(path, item.offset, item.size))
        return Contents(name=path.stem, format="sif")
    compression = inspect_pack.compression_of(path, start)
    stage = (paths.shipped("scripts") / "stage.sh").read_text()
    done = host.shell(stage + _LIST, path, compression)
    if done.code:
        detail = done.stderr[-500:]
        raise ArtifactError(f"{host.ssh} cannot read {path} through", detail=detail)
    members = re.findall(r"^\S+ \S+ +(\d+) \S+ \S+ +(.*?)(?: -> .*| link to .*)?$", done.text, re.M)
    names = [os.path.normpath(name) for _, name in members]
    unpacked_size = sum(in_pages(int(length)) for length, _ in members)
    return inspect_pack.from_names(path, compression, names, unpacked_size)
