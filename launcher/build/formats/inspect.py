"""Works out the manifest of an artifact that has none, such as a user's own tarball or SIF."""

from __future__ import annotations

import glob
import json
import re
import shlex
from pathlib import Path

import msgspec

from launcher.build.artifact import (
    CONTENTS_NAME,
    MANIFEST_VERSION,
    Artifact,
    Contents,
    Manifest,
    Package,
    check_against,
    manifest_path,
)
from launcher.build.formats import apptainer, sif_format
from launcher.build.formats.inspect_pack import is_oci_archive, require_default_extra, survey_pack
from launcher.build.formats.oci_archive import OciArchive
from launcher.errors import ArtifactError
from launcher.util.files import read_versioned, write_json
from launcher.util.hashing import sha256_of
from launcher.util.progress import step

_LIST_PACKAGES = """
import importlib.metadata as m, json, platform
found = {d.metadata["Name"].lower(): d.version for d in m.distributions() if d.metadata["Name"]}
print("facts:", json.dumps([platform.python_version(), found]))
"""
_ANY_PYTHON = 'exec "$(command -v python || command -v python3 || echo python)" -Ic "$0"'
LIST_PACKAGES = ["sh", "-c", _ANY_PYTHON, _LIST_PACKAGES]


def memo(sha256: str, cache: Path) -> Path:
    return cache / "surveys" / f"{sha256}.json"


def open_artifact(path: Path, cache: Path) -> Artifact:
    """Checks a file against the manifest beside it, or reads it through if it has none."""
    if not path.is_file():
        split = any(path.parent.glob(f"{glob.escape(path.name)}.part*"))
        hint = "cat {0}.part* > {0}".format(shlex.quote(str(path))) if split else ""
        raise ArtifactError(f"there is no artifact at {path}", hint=hint)
    if not manifest_path(path).exists():
        return Artifact(path, survey(path, cache))

    manifest = read_versioned(manifest_path(path), Manifest, MANIFEST_VERSION)
    check_against(manifest, str(path), path.stat().st_size, lambda: sha256_of(path, cache))
    return Artifact(path, manifest)


def survey(path: Path, cache: Path) -> Manifest:
    sha256 = sha256_of(path, cache)
    known = memo(sha256, cache)
    if known.exists():
        return read_versioned(known, Manifest, MANIFEST_VERSION, f"delete {known}")
    with path.open("rb") as file:
        start = file.read(512)
    with step(f"Reading {path.name}"):
        if sif_format.is_sif(start):
            contents = _survey_sif(path)
        elif is_oci_archive(path):
            contents = _survey_oci(path)
        else:
            contents = survey_pack(path, start)
    manifest = contents.stamped(sha256, path.stat().st_size)
    if manifest.ray:  # otherwise a later look, with Apptainer at hand, may learn more
        write_json(known, manifest)
    return manifest


def _survey_sif(path: Path) -> Contents:
    for item in sif_format.read_objects(path):
        if item.name == CONTENTS_NAME:
            with path.open("rb") as file:
                file.seek(item.offset)
                return embedded(path, file.read(item.size))
    said = apptainer.run_inside(path, LIST_PACKAGES)
    return from_listed_packages(path, said) if said else Contents(name=path.stem, format="sif")


def from_listed_packages(path: Path, said: str) -> Contents:
    version, found = json.loads(re.findall(r"facts: (.*)", said)[-1])
    if "ray" not in found:
        raise ArtifactError(
            f"the Python on the PATH of {path} has no Ray",
            hint="install ray[default] in the image, and set PATH under %environment",
        )
    require_default_extra(path, found)
    packages = tuple(Package(name, found[name], "pip") for name in sorted(found))
    return Contents(
        name=path.stem, format="sif", python=version, ray=found["ray"], packages=packages
    )


def _survey_oci(path: Path) -> Contents:
    archive = OciArchive(path)
    for blob in archive.blobs:
        for _ in archive.blob(blob):  # checks its digest
            pass
    if CONTENTS_NAME in archive:
        return embedded(path, json.dumps(archive.document(CONTENTS_NAME)).encode())
    name = path.name.partition(".")[0]
    return Contents(name=name, format="oci", image_digest=archive.entry["digest"])


def embedded(path: Path, data: bytes) -> Contents:
    try:
        contents = msgspec.json.decode(data, type=Contents)
    except msgspec.DecodeError as error:
        raise ArtifactError(f"{path} is damaged", detail=str(error)) from None
    if contents.version > MANIFEST_VERSION:
        raise ArtifactError(
            f"{path} has format version {contents.version}", hint="upgrade launcher"
        )
    return contents
