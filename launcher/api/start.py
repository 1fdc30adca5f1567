"""`up` starts a cluster, `rerun` repeats one, and `dry_run` shows what it would submit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from launcher.api import notebook
from launcher.api.cluster import Cluster, left_running
from launcher.api.lease import Lease
from launcher.api.lookup import get
from launcher.api.signatures import takes_options
from launcher.backends.registry import get_backend
from launcher.config.keywords import LookupOptions, UpOptions
from launcher.errors import AccessError, ClusterError
from launcher.lifecycle.request import repeated_request, resolve_request
from launcher.lifecycle.resume import copy_results
from launcher.lifecycle.submit import create, plan_cluster, render, submit, taken_back_on
from launcher.staging.earlier_run import EarlierRun
from launcher.state.store import ClusterStore

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options(UpOptions)
def up(
    command: Sequence[str] = (),
    *,
    name: str | None = None,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    mounts: Sequence[str] = (),
    timeline: bool = False,
    auth: bool = True,
    detach: bool = False,
    lease: str = "5m",
    site: str | Path | None = None,
    **options: Unpack[UpOptions],
) -> Cluster:
    """Starts a Ray cluster, after locking and building whatever is missing.

    Unless it is detached, the cluster ends when this process exits. An option that is left out
    comes from the settings, or else has the default that is given here.

    Args:
        command: The program to run on the head and its arguments, as a list. The cluster ends
            when it does. Default: none, so the cluster runs until it is stopped or idle.
        name: The name of the cluster. Default: the script's name with a random suffix.
        workdir: The folder that the command and its tasks run in. Over SSH it is copied to the
            site, unless it is given as site:PATH. Default: the current folder.
        setenv: Environment variables for every node. Their values are kept secret.
        mounts: Folders to bind into a SIF, each as SOURCE:TARGET or SOURCE:TARGET:ro. For pods,
            SOURCE is pvc:NAME, secret:NAME or configmap:NAME.
        timeline: Whether to save Ray's timeline among the results.
        auth: Whether to protect the cluster with a Ray token. Ray before 2.52 needs False.
        detach: Whether to return as soon as the job is queued, and let the cluster outlive this
            process.
        lease: How long the cluster outlives this process if that is killed, or `never` for no
            limit. It ends no running command or Ray job. A cluster that is detached, or has a
            command of its own, has no lease.
        **options: The options of `launcher up`, with underscores for dashes.

    Returns:
        The cluster, once every node has joined. With `detach`, once its job is queued.

    Raises:
        ConfigError: An option, a setting or a project file is not valid.
        RequestError: The site cannot give what was asked for.
        BuildError: The environment cannot be locked or built.
        AccessError: The site cannot be reached.
        ClusterError: The name is taken, or the cluster failed to start.
    """
    notebook.show_progress()
    request = resolve_request(site, **options)
    draft = plan_cluster(
        request,
        name=name,
        command=command,
        workdir=workdir,
        setenv=setenv or {},
        mounts=mounts,
        timeline=timeline,
        auth=auth,
        dry_run=False,
        lease="never" if detach else str(lease),
    )
    return _start(create(draft), detach)


@takes_options(UpOptions)
def rerun(
    run: str | None = None,
    command: Sequence[str] = (),
    *,
    resume: bool = False,
    name: str | None = None,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    mounts: Sequence[str] = (),
    timeline: bool | None = None,
    auth: bool | None = None,
    detach: bool = False,
    lease: str = "5m",
    site: str | Path | None = None,
    **options: Unpack[UpOptions],
) -> Cluster:
    """Runs an earlier run again, with the same code, environment and options.

    An argument that is left out is as it was in that run, whatever its usual default. The run's
    variables are needed again, from this process, `env_files` or `setenv`.

    Args:
        run: What `get` takes. Default: the only live cluster, or else the newest.
        command: Another program to run, and its arguments.
        resume: Whether the new run begins with a copy of the earlier one's results.
        name: Another name for the new run.
        workdir: A folder whose present code is to run, in place of the earlier run's.
        setenv: Environment variables for every node, as for `up`.
        mounts: Other folders to mount, as for `up`.
        timeline: Whether to save Ray's timeline among the results.
        auth: Whether to protect the cluster with a Ray token.
        detach: Whether to return as soon as the job is queued, as for `up`.
        lease: How long the cluster outlives this process if that is killed, as for `up`.
        site: The site to look at. The new run is at the earlier one's, with the same profile.
        **options: The options of `launcher up`, with underscores for dashes.

    Returns:
        The cluster, once every node has joined. With `detach`, once its job is queued.

    Raises:
        ConfigError: An option is not valid, or a variable is missing.
        RequestError: The site cannot give what was asked for.
        AccessError: The site cannot be reached.
        ClusterError: The run's code or environment cannot be had again, its name is taken, or
            the cluster failed to start.
    """
    notebook.show_progress()
    place = {key: options.get(key) for key in LookupOptions.__annotations__}
    found = get(run, site, **cast(LookupOptions, place))
    earlier = EarlierRun(found._store, resume)
    plan = earlier.plan
    backend = get_backend(plan.backend)
    profile = backend.saved_profile(found._store)
    if not profile:
        raise ClusterError(f"the site has lost the profile of {earlier.reference}")
    place = {"ssh": earlier.host.ssh or False, "namespace": backend.namespace_of(plan) or None}
    arguments = {**options, **place}
    draft = plan_cluster(
        repeated_request(profile, earlier.given.options, arguments),
        name=plan.name if name is None else name,
        command=command or plan.command,
        workdir=workdir,
        setenv=setenv,
        mounts=mounts or [str(mount) for mount in plan.mounts],
        timeline=plan.timeline if timeline is None else timeline,
        auth=plan.auth if auth is None else auth,
        lease="never" if detach else str(lease),
        earlier=earlier,
    )
    if resume:
        earlier.require_resumable(bool(found.status().ending), draft.workdir.is_copied)
    store = create(draft)
    if resume:
        with taken_back_on(BaseException, store):
            copy_results(found._store.latest()[0], store)
    return _start(store, detach)


def _start(store: ClusterStore, detach: bool) -> Cluster:
    cluster = Cluster(store)
    try:
        try:
            submit(store)
        except AccessError as error:
            raise left_running(error, cluster.name) from None
        if not detach:
            cluster._lease = Lease(store, cluster.down)
            cluster.wait_until_ready()
    except KeyboardInterrupt:
        cluster.down()
        raise
    return cluster


@takes_options(UpOptions)
def dry_run(
    command: Sequence[str] = (),
    *,
    name: str | None = None,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    mounts: Sequence[str] = (),
    timeline: bool = False,
    auth: bool = True,
    site: str | Path | None = None,
    **options: Unpack[UpOptions],
) -> str:
    """Returns what `up` would submit, without building or submitting anything.

    Args:
        command: The program to run on the head and its arguments, as a list.
        name: The name of the cluster, as for `up`.
        workdir: The folder that the command runs in, as for `up`.
        setenv: Environment variables for every node. Their values are not in the result.
        mounts: Folders or volumes to mount, as for `up`.
        timeline: Whether to save Ray's timeline among the results.
        auth: Whether to protect the cluster with a Ray token.
        **options: The options of `launcher up`, with underscores for dashes.

    Returns:
        The job script, or the manifests as YAML.

    Raises:
        ConfigError: An option, a setting or a project file is not valid.
        RequestError: The site cannot give what was asked for.
    """
    draft = plan_cluster(
        resolve_request(site, **options),
        name=name,
        command=command,
        workdir=workdir,
        setenv=setenv or {},
        mounts=mounts,
        timeline=timeline,
        auth=auth,
        dry_run=True,
    )
    return render(draft)
