"""Says what a cluster has, and how the folder that started it differs. It changes nothing."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.build.file_listing import Listing
from launcher.config.plan import Plan, Revision
from launcher.errors import BuildError, ConfigError
from launcher.node.protocol.trees import hash_of
from launcher.state.store import ClusterStore
from launcher.sync.project import Project
from launcher.sync.whose_folder import is_origins_machine


class Deployed(msgspec.Struct, frozen=True):
    """Which code and which lock a cluster has.

    For an ended cluster, only `environment` is known if the rest would need a login.

    Attributes:
        folder: The working folder that it was started with, on the machine of its `up`. It is
            empty for `site:PATH`, and if an earlier release started the cluster.
        code: A hash of its copy of that folder, or of its command's code. It is empty if the
            cluster reads the folder as it is.
        environment: The name of its environment, artifact or image.
        lock: The digest of its lock, or empty if that is not known.
        differs: What that folder has changed since: `code`, `packages`, both or neither. It is
            None if the cluster has ended, or the folder is not on this machine.
    """

    folder: str
    code: str
    environment: str
    lock: str
    differs: tuple[str, ...] | None


def deployed_on(store: ClusterStore, has_ended: bool) -> Deployed:
    plan = store.plan
    if has_ended and store.needs_login:  # its status must need no login
        return Deployed("", "", plan.environment, "", None)
    is_queued = plan.queued and store.site_root and not store.latest()[1].started
    revision = store.first_revision() if is_queued else store.revision()
    differs = None
    if plan.origin and not has_ended and is_origins_machine(store):
        with suppress(ConfigError, OSError):
            differs = _differences(Project(plan, revision.inputs), revision)
    folder = plan.origin.workdir if plan.origin else ""
    return Deployed(
        folder, revision.code, revision.name or plan.environment, revision.lock, differs
    )


def edited_since_up(plan: Plan) -> Path | None:
    """Returns a file of the current folder that is newer than a cluster which knows no revision."""
    with suppress(ConfigError, OSError):
        for name in Listing(Path.cwd(), sys.maxsize).names():
            if name.is_file() and name.stat().st_mtime > plan.created_at:
                return name
    return None


def _differences(project: Project, revision: Revision) -> tuple[str, ...]:
    os.stat(project.origin.folder)
    found = {"code": _code(project, revision), "packages": _lock(project, revision)}
    had = {"code": revision.code, "packages": revision.lock}
    return tuple(part for part in found if found[part] != had[part])


def _code(project: Project, revision: Revision) -> str:
    plan = project.plan
    if plan.has_frozen_code:
        from launcher.staging.frozen_code import freeze

        folders = [each.folder for each in revision.projects if each.live]
        return hash_of(freeze(plan.command, Path(plan.workdir), folders))
    return project.files.name if project.files else ""


def _lock(project: Project, revision: Revision) -> str:
    if not project.origin.choice or project.remembered_key() == revision.key:
        return revision.lock
    from launcher.build.lock.locking import checked_lock

    try:
        return checked_lock(project.find().spec).digest
    except (BuildError, ConfigError):  # it has yet to be locked
        return ""
