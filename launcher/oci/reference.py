"""An image's name in a registry."""

from __future__ import annotations

import re
from dataclasses import dataclass

import docker.auth

from launcher.errors import ConfigError

_PATH_COMPONENT = r"[a-z0-9]+(?:(?:\.|_{1,2}|-+)[a-z0-9]+)*"
_PATH = rf"{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*"
_TAG = r"\w[\w.-]{0,127}"
_LONGEST_NAME = 500
_HOST = r"(?:[A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
# `ray.sif` is also a valid name on Docker Hub, which is not where its user would have us look.
_FILE = re.compile(r"[./~].*|[^:]*\.(sif|tar|tgz|zst|gz)")
DIGEST = r"sha256:[0-9a-f]{64}"
HUB: str = docker.auth.INDEX_NAME


@dataclass(frozen=True)
class Reference:
    """An image name of the form REGISTRY/REPOSITORY:TAG, which a digest may follow."""

    registry: str
    repository: str
    tag: str
    digest: str = ""

    @classmethod
    def parse(cls, text: str) -> Reference:
        """Parses an image name as Docker does. Raises ConfigError if it cannot be pushed to."""
        reference = cls._match(text)
        if not reference or reference.digest or "/" not in text.removeprefix("docker://"):
            raise ConfigError(
                f"{text!r:.300} is not an image name to push to",
                hint="REGISTRY/PROJECT/NAME:TAG, in lower case, with no https:// and no digest",
            )
        return reference

    @classmethod
    def parse_source(cls, text: str) -> Reference:
        """Parses the name of an image to pull. Raises ConfigError if it is not one."""
        reference = cls._match(text)
        is_file = _FILE.fullmatch(text.strip())
        if is_file or not reference:
            hint = "REGISTRY/PROJECT/NAME:TAG or NAME@sha256:DIGEST, in lower case and no https://"
            raise ConfigError(
                f"{text!r:.300} is not the name of an image in a registry",
                hint="--artifact, for a file" if is_file else hint,
            )
        return reference

    @classmethod
    def _match(cls, text: str) -> Reference | None:
        text = text.strip().removeprefix("docker://")
        if len(text) > _LONGEST_NAME:
            return None
        first, _, rest = text.partition("/")
        has_registry = rest and (first == "localhost" or "." in first or ":" in first)
        registry, path = (first, rest) if has_registry else (HUB, text)
        match = re.fullmatch(rf"({_PATH})(?::({_TAG}))?(?:@({DIGEST}))?", path, re.ASCII)
        if not match or not re.fullmatch(_HOST, registry):
            return None
        registry = HUB if registry in (f"index.{HUB}", f"registry-1.{HUB}") else registry
        is_official = registry == HUB and "/" not in match[1]
        repository = f"library/{match[1]}" if is_official else match[1]
        return cls(registry, repository, match[2] or "latest", match[3] or "")

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}" if self.digest else f"{self.name}:{self.tag}"

    @property
    def name(self) -> str:
        """The image name without its tag."""
        return f"{self.registry}/{self.repository}"
