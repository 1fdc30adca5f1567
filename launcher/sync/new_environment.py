"""Builds a whole new environment for a cluster, and puts it where the nodes can stage it."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import msgspec

from launcher.backends.registry import get_backend
from launcher.build import builder
from launcher.build.artifact import Artifact, spans_of
from launcher.config.options import Options
from launcher.config.plan import Input
from launcher.config.request import Request
from launcher.errors import ClusterError
from launcher.hosts import transfer
from launcher.staging import node_bundle
from launcher.staging.artifacts import was_cleared
from launcher.staging.environment import Needs, Source
from launcher.staging.projects import Projects
from launcher.state.store import ClusterStore
from launcher.sync.project import Project, left_out_for
from launcher.util.pieces import read_spans


class Tarball:
    """An environment for pods, which get its pieces from their head."""

    def __init__(self, store: ClusterStore, project: Project) -> None:
        found, built, _ = project.environment
        name = store.plan.name
        if found.spec.selection.base or not builder.can_build():
            why = "has a base image" if found.spec.selection.base else "cannot be built here"
            message = f"{name} can only have packages added, as its environment {why}"
            raise ClusterError(message, hint=f"launcher down {name}, and `up` again; or --no-sync")
        _needs(store).check_versions(found.spec.name, built.ray, built.cuda)
        artifact = builder.build_in_pieces(found.spec, built, project.cache, "pack")
        self.pieces = tuple(piece.sha256 for piece in artifact.manifest.pieces)
        self._spans = dict(zip(self.pieces, spans_of(artifact), strict=True))

    def has_blob(self, name: str) -> bool:
        return name in self._spans

    def open_blob(self, name: str) -> IO[bytes]:
        return io.BytesIO(b"".join(read_spans([self._spans[name]])))


def build_image(store: ClusterStore, project: Project) -> Artifact:
    """Returns an environment for pods that have yet to be made."""
    found, built, _ = project.environment
    _needs(store).check_versions(found.spec.name, built.ray, built.cuda)
    return builder.build(found.spec, built, project.cache, "oci")


class SiteUpdate:
    """An update's folder on a site's shared storage, with the artifact that it names."""

    def __init__(
        self, store: ClusterStore, project: Project, projects: Projects, inputs: Sequence[Input]
    ) -> None:
        """Builds and sends the artifact, and fills in `projects`."""
        root = store.site_root
        backend = get_backend(store.plan.backend)
        site = backend.saved_profile(store)
        if not root or not site:
            raise ClusterError(f"{store.cluster.profile} is damaged, so it cannot be updated")
        origin = project.origin
        choices = {"format": origin.format, "build_on": origin.build_on or None}
        options = msgspec.convert({**choices, "ssh": root.host.ssh or False}, Options)
        left_out = tuple(left_out_for(origin))
        request = Request(site, options, backend.caps, frozenset({"ssh"}), secret_files=left_out)
        self._store = store
        self._root = root
        self._projects = projects
        self._inputs = inputs
        self._source = Source(request, _needs(store), project.find()) if origin.choice else None
        self._artifact = self._at_site()

    def install(
        self, name: str, files: Mapping[str, bytes] = {}, snapshot: Path | None = None
    ) -> bool:
        """Makes the folder in one step. Returns False if that name is taken."""
        folder = self._store.cluster.updates / name
        shared = self._projects.live_folders
        own = node_bundle.update_files(
            self._artifact, folder, self._store.plan, shared, self._inputs
        )
        first_piece = spans_of(self._artifact)[0].path if self._artifact else None
        if not transfer.install(self._root.host, folder, {**own, **files}, first_piece, snapshot):
            return False
        if self._artifact and was_cleared(self._artifact, self._root.host):
            self._at_site()  # `gc` removed it just before the folder could protect it
        return True

    def _at_site(self) -> Artifact | None:
        return self._source.at_site(self._root.path, self._projects) if self._source else None


def _needs(store: ClusterStore) -> Needs:
    plan = store.plan
    return Needs(tokens=plan.auth, resources=plan.resources)
