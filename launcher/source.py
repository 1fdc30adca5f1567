"""What a cluster runs from: choosing the format, and getting the artifact to the site."""

from __future__ import annotations

import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from launcher import paths
from launcher.build import builder
from launcher.build.apptainer import find_apptainer
from launcher.build.artifact import FIRST_RAY_WITH_TOKENS, Artifact, has_tokens, open_artifact
from launcher.build.locking import ensure_lock
from launcher.build.spec import Spec, find_spec, read_spec
from launcher.errors import ArtifactError, ConfigError, RequestError
from launcher.progress import log
from launcher.settings import Request
from launcher.sites import Site

_IN_PLACE = "site:"


@dataclass(frozen=True)
class Source:
    request: Request
    spec: Spec | None  # if not, the request names an artifact

    @classmethod
    def of(cls, request: Request, gpus: int) -> Source:
        if request.options.artifact:
            return cls(request, None)
        default = "ray-cuda" if gpus else "ray-cpu"
        return cls(request, read_spec(find_spec(request.options.env, default)))

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else Path(re.split("[?#]", self._given)[0]).name

    @property
    def _given(self) -> str:
        return self.request.options.artifact or ""

    def at_site(self, auth: bool, mounts: bool) -> Artifact:
        """Locks, builds, fetches and copies whatever is missing."""
        site, cache = self.request.site, self.request.site.cache()
        if self.spec:
            builder.require_build_host()
            chosen = self._format()
            _require_mountable(chosen, mounts)
            lock = ensure_lock(self.spec, cache)
            _require_tokens(lock.ray, auth)
            return copy_to_site(builder.build(self.spec, lock, cache, chosen), site)

        artifact = open_given(self._given, cache)
        found = artifact.manifest.format
        if found == "oci":
            hint = "the .sif or .tar.zst of the same build"
            raise ArtifactError(f"{self.name} is an image for a container engine", hint=hint)
        if "format" in self.request.insisted and found != self.request.options.format:
            raise ConfigError(f"{self.name} has the format {found}", hint="leave out --format")
        _require_mountable(found, mounts)
        _require_tokens(artifact.manifest.ray, auth)
        return artifact if self._given.startswith(_IN_PLACE) else copy_to_site(artifact, site)

    def _format(self) -> str:
        """A format that the user names is taken on trust: Apptainer may be on the nodes only."""
        site = self.request.site
        if self.request.options.format:
            return self.request.options.format
        if site.format == "sif" and not _has_apptainer(site):
            log.info("There is no Apptainer here, so the nodes get a tarball")
            return "pack"
        return site.format


def open_given(text: str, cache: Path) -> Artifact:
    """A path, `site:PATH` or a URL."""
    if re.match("https?://", text):
        from launcher.publish.download import fetch

        return fetch(text, cache)
    return open_artifact(site_path(text), cache)


def site_path(text: str) -> Path:
    return paths.typed(text.removeprefix(_IN_PLACE)).resolve()


def copy_to_site(artifact: Artifact, site: Site) -> Artifact:
    """The nodes read our own copy, so rebuilding or moving the original harms no queued job."""
    return artifact.copy_to(site.made_root() / "artifacts" / artifact.manifest.sha256, site.cache())


def _has_apptainer(site: Site) -> bool:
    if find_apptainer():
        return True
    if not site.modules:
        return False
    probe = f"module load {shlex.join(site.modules)}; command -v apptainer singularity"
    return not subprocess.run(["bash", "-c", probe], input=b"", capture_output=True).returncode


def _require_mountable(chosen: str, mounts: bool) -> None:
    if mounts and chosen != "sif":
        raise RequestError(
            "--mount needs a SIF: a tarball runs on the node's own file system",
            hint="--format sif, or use the source path as it is",
        )


def _require_tokens(ray: str | None, auth: bool) -> None:
    if auth and ray and not has_tokens(ray):
        raise ArtifactError(
            f"Ray {ray} has no token authentication",
            detail="anyone who can reach the nodes could run code as you",
            hint=f"ray[default]>={FIRST_RAY_WITH_TOKENS}, or --no-auth to accept that",
        )
