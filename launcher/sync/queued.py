"""Replaces the code and the environment of a job that is still queued."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from launcher.backends.registry import get_backend
from launcher.build.lock.lockfile import encode_lock
from launcher.config.command import require_script
from launcher.errors import ClusterError
from launcher.hosts import HERE
from launcher.node.protocol.constants import KEPT
from launcher.staging.snapshot import Snapshot
from launcher.staging.workdir import Workdir, require_sent
from launcher.state.store import ClusterStore
from launcher.sync.inputs import deliver
from launcher.sync.new_environment import SiteUpdate, build_image
from launcher.sync.project import Project
from launcher.util.files import encode_json


def replace_in_queue(store: ClusterStore, project: Project) -> bool:
    """Returns False if the job has started first, and so has not got the update."""
    plan = store.plan
    if plan.snapshot and plan.given and plan.given.resumes:
        raise ClusterError(
            f"an update would replace the results that {plan.name} is to resume from",
            hint=f"launcher down {plan.name}, and "
            f"`launcher rerun {plan.given.repeats} --resume --workdir .`",
        )
    origin = project.origin
    root = store.site_root
    folder = Path(origin.workdir)
    command = () if plan.mounts or not origin.workdir else plan.command
    require_script(command, folder, dry_run=False)
    planned = project.inputs.planned if project.inputs else ()
    snapshot = None
    if plan.snapshot:
        snapshot = Snapshot(folder, origin.copy_limit, project.left_out)
        require_sent(command, folder, frozenset(snapshot.names()), snapshot.left_out, planned)
    projects = project.new_projects()
    projects.revision = store.revision()  # an artifact or an image stays
    host = root.host if root else HERE
    workdir = Workdir(origin.workdir, host, snapshot, "", projects, plan.has_frozen_code)
    if root:
        return _replace_at_site(store, root.path, project, workdir)
    image = None
    if origin.choice:
        image = build_image(store, project)
        projects.revision = project.environment.revision
    workdir = workdir.with_tree(project.cache, plan.takes_updates)
    backend = get_backend(plan.backend)
    revision = replace(workdir.revision(), inputs=deliver(store, project))
    return backend.replace_inputs(store, revision, workdir.snapshot, image)


def _replace_at_site(store: ClusterStore, root: Path, project: Project, workdir: Workdir) -> bool:
    """scripts/job/job.sh takes the last of the numbered updates as the job starts."""
    plan = store.plan
    inputs = deliver(store, project)
    update = SiteUpdate(store, project, workdir.projects, inputs)
    workdir = workdir.with_tree(project.cache, plan.takes_updates)
    frozen = workdir.frozen_code(plan.command)
    revision = replace(workdir.revision(frozen), inputs=inputs)
    files = {"verdict": KEPT.encode()}
    if workdir.projects.lock:
        files[store.cluster.lock.name] = encode_lock(workdir.projects.lock)
    if frozen:
        files[store.cluster.frozen_code.name] = frozen
    tried = -1
    # The number is taken either by another update or, for good, by the job's start.
    while tried != (count := len(store.queued_updates())):
        tried = count
        name = str(count + 1)
        files[store.cluster.revision.name] = encode_json(replace(revision, environment=name))
        if update.install(name, files, workdir.send(root)):
            return True
    return False
