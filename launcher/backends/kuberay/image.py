"""Chooses the image that pods run: the one from --image, or one that is built and pushed first."""

from __future__ import annotations

import re
from contextlib import suppress

from launcher.backends.kuberay.rules import KubernetesRules
from launcher.build import builder
from launcher.build.artifact import Artifact
from launcher.build.lock.locking import ensure_lock
from launcher.errors import ArtifactError, ConfigError, PublishError, RequestError
from launcher.publish import registry
from launcher.publish.reference import Reference
from launcher.staging.environment import Source, open_given
from launcher.staging.site_folder import cache_for
from launcher.util.progress import log

_DIGEST = r"@sha256:[0-9a-f]{64}"


def planned_image(source: Source) -> str:
    """Returns the image's name without building it or contacting a registry.

    The digest is a placeholder if the image has yet to be built. Raises ConfigError or
    RequestError if the options name no valid image or registry.
    """
    options = source.request.options
    if options.image:
        Reference.parse(re.sub(f"{_DIGEST}$", "", options.image))
        return options.image.removeprefix("docker://")
    if not options.registry:
        raise RequestError(
            f"the pods need {source.name} as an image in a registry",
            hint="--registry HOST/PROJECT to build and push it, or --image with one that is there",
        )
    return f"{_target(source, source.name, 'planned').name}@sha256:..."


def pushed_image(source: Source) -> str:
    """Returns the image for the pods, after building and pushing it if --image is not given.

    It is pinned by digest where possible, so that every pod runs the same image.
    """
    if source.request.options.image:
        return _pinned(planned_image(source))
    artifact = _artifact(source)
    target = _target(source, artifact.manifest.name, _tag(artifact.manifest.image_digest or ""))
    return _for_pods(source, target, registry.push(artifact.path, target))


def pushed_before(source: Source, name: str, digest: str) -> str:
    """Returns what `pushed_image` would if the registry has that digest, and otherwise ""."""
    target = _target(source, name, _tag(digest))
    with suppress(PublishError):
        if registry.digest_of(target) == digest:
            return _for_pods(source, target, f"{target.name}@{digest}")
    return ""


def _tag(digest: str) -> str:
    return digest.partition(":")[2][:12]


def _for_pods(source: Source, target: Reference, pinned: str) -> str:
    """Swaps in the profile's `pull_registry`, if pods reach the registry under another name."""
    pull_registry = source.request.site.rules(KubernetesRules).pull_registry
    return pinned.replace(target.registry, pull_registry, 1) if pull_registry else pinned


def _artifact(source: Source) -> Artifact:
    if source.spec:
        builder.require_build_host()
        cache = cache_for(source.request)
        lock = ensure_lock(source.spec, cache)
        source.needs.check_versions(source.name, lock.ray, lock.cuda)
        return builder.build(source.spec, lock, cache, "oci")
    artifact = open_given(source.request.options.artifact or "", source.request)
    if artifact.manifest.format != "oci":
        hint = "the .oci.tar of the same build, or --image"
        raise ArtifactError(f"pods cannot run {source.name}, which is not an OCI image", hint=hint)
    source.needs.check_versions(source.name, artifact.manifest.ray, artifact.manifest.cuda)
    return artifact


def _target(source: Source, name: str, tag: str) -> Reference:
    place = (source.request.options.registry or "").rstrip("/")
    repository = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
    try:
        return Reference.parse(f"{place}/{repository}:{tag}")
    except ConfigError:
        hint = "--registry HOST/PROJECT, in lower case and with no https://"
        raise ConfigError(f"{place!r} is not a valid registry path", hint=hint) from None


def _pinned(image: str) -> str:
    if re.search(f"{_DIGEST}$", image):
        return image
    reference = Reference.parse(image)
    try:
        return f"{reference.name}@{registry.digest_of(reference)}"
    except PublishError as error:
        log.warning("%s, so the pods pull it by its tag, which may change", error.message)
        return image
