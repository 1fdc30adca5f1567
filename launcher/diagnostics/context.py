"""What `up` would ask for and run from, as far as that is known without building or fetching."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from launcher.build import builder
from launcher.build.artifact import (
    MANIFEST_VERSION,
    SUFFIXES,
    Manifest,
    check_against,
    manifest_path,
)
from launcher.build.formats import sif_format
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.environment import Spec
from launcher.config.plan import Plan
from launcher.config.request import Request
from launcher.diagnostics.checklist import Finding
from launcher.errors import ArtifactError, BuildError, ConfigError, LauncherError
from launcher.hosts import HERE, Host
from launcher.lifecycle.submit import Submission, plan_cluster
from launcher.staging.artifacts import has_apptainer
from launcher.staging.environment import (
    IN_PLACE,
    SELECTING,
    Needs,
    Source,
    builds_on_site,
    site_path,
)
from launcher.staging.site_folder import cache_for
from launcher.util.files import parse_versioned
from launcher.util.progress import log
from launcher.util.units import MIB, show_size

_ANY = "unused.invalid/any:0"  # passes for a file and for an image
ENVIRONMENT_FIX = "another --env or --artifact"
REQUEST_FIX = "other options; `launcher sites SITE` shows the profile"


@dataclass(frozen=True)
class Environment:
    """A size of 0, and a text that is empty, are not known."""

    name: str
    format: str
    standing: str
    cuda: str | None = ""  # None: it has none
    size: int = 0
    unpacked_size: int = 0
    sha256: str = ""
    image_digest: str = ""
    built_as: str = ""  # the name in its manifest
    in_place: bool = False
    fix: str = ""
    glibc: str = ""  # that a tarball needs, if that is newer than usual

    @property
    def staged_size(self) -> int:
        return self.size if self.format == "sif" else self.unpacked_size


class CheckContext:
    def __init__(self, request: Request) -> None:
        self.request, self.site, self.host = request, request.site, request.host
        self._in_pods = request.site.backend == "kuberay"

    def check_request(self) -> Finding:
        asked = self.plan.resources
        return Finding("ok", f"job {asked.within}: {asked}" if asked.within else str(asked))

    def check_environment(self) -> Finding:
        found = self.environment
        kind = {"pack": "a tarball", "sif": "a SIF", "oci": "an image"}.get(found.format)
        facts = [kind, found.size and show_size(found.size), found.cuda and f"CUDA {found.cuda}"]
        known = ", ".join(str(fact) for fact in facts if fact)
        seen = f"{found.name}{known and f' ({known})'} {found.standing}"
        seen += f"; it is {self.source.found.description}" if self.source.found else ""
        return Finding("warning" if found.fix else "ok", seen, found.fix)

    @property
    def plan(self) -> Plan:
        return self.draft.plan

    @cached_property
    def draft(self) -> Submission:
        # The environment has its own check, and a fault in it must not hide one in the request.
        return self.drafted(None, (), **{"image" if self._in_pods else "artifact": _ANY})

    def drafted(self, name: str | None, command: Sequence[str], **changes: object) -> Submission:
        """The request with other options, which name what it is to run from."""
        options = replace(self.request.options, **{"env": None, "artifact": None, **changes})
        explicit_options = self.request.explicit_options - set(SELECTING)
        log.addFilter(_is_warning)  # it would say that it is asking the site for nodes
        try:
            return plan_cluster(
                dataclasses.replace(
                    self.request, options=options, explicit_options=explicit_options
                ),
                name=name,
                command=command,
                workdir=f"{IN_PLACE}/",
                setenv={},
                mounts=(),
                timeline=False,
                auth=True,
                dry_run=False,
            )
        finally:
            log.removeFilter(_is_warning)

    @cached_property
    def source(self) -> Source:
        resources = None
        with suppress(LauncherError):  # the request's own check reports it
            resources = self.plan.resources
        return Source.of(self.request, Needs(tokens=True, resources=resources))

    @cached_property
    def environment(self) -> Environment:
        if spec := self.source.spec:
            return self._from_spec(spec)
        given = self.request.options.artifact or ""
        if re.match("https?://", given):
            format = "sif" if self.source.name.endswith(".sif") else ""
            return Environment(self.source.name, format, "is fetched by `up`, and was not read")
        in_place = given.startswith(IN_PLACE)
        host = self.host if in_place else HERE
        found = self._from_file(host, site_path(given, host))
        if (found.format == "oci") != self._in_pods:
            hint = f"the {'.oci.tar' if self._in_pods else '.sif or .tar.zst'} of the same build"
            raise ArtifactError(f"{self.site.name} cannot run {found.name}", hint=hint)
        if (
            "format" in self.request.explicit_options
            and found.format != self.request.options.format
        ):
            hint = "leave out --format"
            raise ConfigError(f"{found.name} has the format {found.format}", hint=hint)
        return dataclasses.replace(found, in_place=in_place)

    def _from_spec(self, spec: Spec) -> Environment:
        builder_name = self.host.ssh if builds_on_site(self.request) else "this machine"
        format = "oci" if self._in_pods else self.request.options.format
        if not format:
            can = self.site.format == "sif" and has_apptainer(self.host, self.site)
            format = "sif" if can else "pack"
        try:
            lock = checked_lock(spec)
        except BuildError as error:
            standing = f"is not known in detail, as {error.message}"
            return Environment(spec.name, format, standing, fix=error.hint)
        self.source.needs.check_versions(spec.name, lock.ray, lock.cuda)
        self.source.check_glibc(format, lock.glibc)
        folder = cache_for(self.request) / "builds" / builder.build_key(spec, lock)
        built = folder / (spec.name + SUFFIXES[format])
        if built.exists() and (manifest := _manifest(HERE, built)):
            return _described(spec.name, manifest, "is built")
        standing = f"is locked; {builder_name} will build it"
        return Environment(spec.name, format, standing, lock.cuda, glibc=lock.glibc)

    def _from_file(self, host: Host, path: Path) -> Environment:
        """The hash is left to `up`, as it means reading gigabytes."""
        size = int(host.shell('[[ -f $1 && -r $1 ]] && stat -Lc %s "$1"', path).text or 0)
        if not size:
            raise ArtifactError(f"there is no artifact at {path}")
        if manifest := _manifest(host, path):
            check_against(manifest, str(path), size, lambda: manifest.sha256)
            self.source.needs.check_versions(path.name, manifest.ray, manifest.cuda)
            self.source.check_glibc(manifest.format, manifest.glibc)
            return _described(path.name, manifest, "is there")
        is_sif = sif_format.is_sif(host.read_from(path, 0, MIB))
        format = "sif" if is_sif else "oci" if self._in_pods else "pack"
        return Environment(path.name, format, "has no manifest, and was not read", size=size)


def _manifest(host: Host, artifact: Path) -> Manifest | None:
    text = host.read(path := manifest_path(artifact))[0]
    return parse_versioned(text, str(path), Manifest, MANIFEST_VERSION) if text else None


def _described(name: str, found: Manifest, standing: str) -> Environment:
    sizes = found.size, found.unpacked_size
    identity = found.sha256, found.image_digest or "", found.name
    return Environment(
        name, found.format, standing, found.cuda, *sizes, *identity, glibc=found.glibc
    )


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
