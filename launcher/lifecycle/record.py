"""Says what a run was, as far as `rerun` needs that."""

from __future__ import annotations

from typing import Any

import msgspec

from launcher.config.plan import Input, Revision
from launcher.lifecycle import cluster_index
from launcher.state.store import ClusterStore


class Record(msgspec.Struct, frozen=True):
    """What a run was started with. An update of its queued job counts, and a later one does not.

    Attributes:
        options: Its options and settings, as the keywords of `up`.
        variables: The names of its environment variables. Their values are never kept.
        repeats: The run that it is a rerun of, as `NAME/N`. It is empty otherwise.
        resumes: Whether it began with a copy of that run's results.
        lock: The digest of its lock, if that is known.
        artifact: The SHA-256 of its tarball or SIF. It is empty on Kubernetes.
        code: A hash of its copy of the working folder, or of its command's code.
        commit: The git commit of its working folder. It is empty outside a repository.
        is_dirty: Whether that repository had changed or untracked files.
        inputs: Its data and models.
    """

    options: dict[str, Any]
    variables: tuple[str, ...]
    repeats: str
    resumes: bool
    lock: str
    artifact: str
    code: str
    commit: str
    is_dirty: bool
    inputs: tuple[Input, ...]


def record_of(store: ClusterStore, has_ended: bool) -> Record | None:
    given = store.plan.given
    if not given:
        return None
    if has_ended and store.needs_login:
        revision = cluster_index.noted_revision(store) or Revision()
    else:
        revision = store.first_revision()
    return Record(
        given.options,
        given.variables,
        given.repeats,
        given.resumes,
        revision.lock,
        revision.artifact,
        revision.code,
        revision.commit,
        revision.is_dirty,
        revision.inputs,
    )
