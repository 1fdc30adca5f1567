"""Replaces the code and the environment of a job that is still queued; see scripts/job/job.sh."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from launcher.config.command import require_script
from launcher.node.protocol.constants import KEPT
from launcher.node.protocol.trees import hash_of
from launcher.staging.snapshot import Snapshot
from launcher.staging.workdir import Workdir, require_sent
from launcher.state.store import ClusterStore
from launcher.sync.new_environment import SiteUpdate
from launcher.sync.project import Project
from launcher.util.files import encode_json


def replace_in_queue(store: ClusterStore, project: Project) -> bool:
    """Returns False if the job has started first, and so has not got the update."""
    plan = store.plan
    origin = project.origin
    root = store.site_root
    assert root
    folder = Path(origin.workdir)
    command = () if plan.mounts or not origin.workdir else plan.command
    require_script(command, folder, dry_run=False)
    snapshot = None
    if plan.snapshot:
        snapshot = Snapshot(folder, origin.copy_limit, [*map(Path, origin.left_out)])
        require_sent(command, folder, frozenset(snapshot.names()))
    projects = project.new_projects()
    projects.revision = store.revision()  # an artifact or an image stays
    update = SiteUpdate(store, project, projects)
    workdir = Workdir(origin.workdir, root.host, snapshot, "", projects, plan.has_frozen_code)
    workdir = workdir.with_tree(project.cache, plan.takes_updates)
    frozen = workdir.frozen_code(plan.command)
    revision = replace(projects.revision, code=hash_of(frozen) if frozen else workdir.code)
    files = {"verdict": KEPT.encode()} | (
        {store.cluster.frozen_code.name: frozen} if frozen else {}
    )
    tried = -1
    # The number is taken either by another update or, for good, by the job's start.
    while tried != (count := len(store.queued_updates())):
        tried = count
        name = str(count + 1)
        files[store.cluster.revision.name] = encode_json(replace(revision, environment=name))
        if update.install(name, files, workdir.send(root.path)):
            return True
    return False
