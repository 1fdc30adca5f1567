"""A CycloneDX bill of materials, from the locks. Like the artifacts, it has no date."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import structs

from launcher import __version__
from launcher.build import toolbox
from launcher.build.artifact import Artifact
from launcher.build.lock.lockfile import CondaPackage, Lock, PipPackage

Document = dict[str, Any]
TOOL = "ray-site-launcher"


def bill_of_materials(name: str, lock: Lock, artifacts: Iterable[Artifact]) -> Document:
    system = toolbox.system_packages(lock.target.glibc)
    groups = {
        "environment": lock,
        "system layer of the images": structs.replace(lock, conda=tuple(system), pip=()),
        "decompressor of the tarball": toolbox.recipe("zstd")[1],
    }
    components: dict[str, Document] = {}
    needs: dict[str, set[str]] = {}
    for group, locked in groups.items():
        conda = {package.name: _conda(package) for package in locked.conda}
        for component in [*conda.values(), *map(_pip, locked.pip)]:
            known = components.setdefault(component["purl"], component)
            known["properties"].append({"name": f"{TOOL}:part-of", "value": group})
        for package in locked.conda:
            names = {dependency.split()[0] for dependency in package.depends} & conda.keys()
            needs.setdefault(conda[package.name]["purl"], set()).update(
                conda[each]["purl"] for each in names
            )
    files = [
        {"type": "file", "name": item.path.name, "hashes": _hashes(item.manifest.sha256)}
        for item in artifacts
    ]
    tool = {"type": "application", "name": TOOL, "version": __version__}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, f"{lock.digest} {files}").urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [tool]},
            "component": {
                "type": "container",
                "name": name,
                "version": lock.digest[:12],
                "components": files,
            },
        },
        "components": list(components.values()),
        "dependencies": [{"ref": ref, "dependsOn": sorted(refs)} for ref, refs in needs.items()],
    }


def _conda(package: CondaPackage) -> Document:
    where = {"build": package.build, "channel": package.channel, "subdir": package.subdir}
    component = _component(package, "conda", where)
    # Conda's licence field is free text, which CycloneDX allows as a name.
    return component | (
        {"licenses": [{"license": {"name": package.license}}]} if package.license else {}
    )


def _pip(package: PipPackage) -> Document:
    if package.source:  # as `pypi`, a scanner would take it for a stranger's package of that name
        return _component(package, "generic", {"checksum": f"sha256:{package.sha256}"})
    return _component(package, "pypi", {"file_name": package.file})


def _component(package: CondaPackage | PipPackage, kind: str, where: dict[str, str]) -> Document:
    purl = f"pkg:{kind}/{package.name}@{quote(package.version)}?{urlencode(where)}"
    return {
        "type": "library",
        "bom-ref": purl,
        "name": package.name,
        "version": package.version,
        "purl": purl,
        "hashes": _hashes(package.sha256),
        "properties": [],
    }


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]
