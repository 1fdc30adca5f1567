"""`up`: starts a cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.api import notebook
from launcher.api.cluster import Cluster, left_running
from launcher.api.lease import Lease
from launcher.errors import AccessError
from launcher.lifecycle.request import resolve_request

if TYPE_CHECKING:
    pass


def up(
    command: Sequence[str] = (),
    *,
    site: str | Path | None = None,
    name: str | None = None,
    env: str | Path | None = None,
    artifact: str | Path | None = None,
    format: str | None = None,
    nodes: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    memory: str | None = None,
    time: str | None = None,
    account: str | None = None,
    partition: str | None = None,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    mounts: Sequence[str] = (),
    timeline: bool = False,
    auth: bool = True,
    detach: bool = False,
    ssh: str | bool | None = None,
    workspace: str | None = None,
    build_on: str | None = None,
    storage: str | None = None,
    storage_ca: str | Path | None = None,
    image: str | None = None,
    registry: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    secrets: Sequence[str] | None = None,
    service_account: str | None = None,
    pod_patch: str | Path | None = None,
    head_cpus: int | None = None,
    head_gpus: int | None = None,
    head_memory: str | None = None,
    route: str | None = None,
    size: str | None = None,
    idle_timeout: str | None = None,
    max_restarts: int | None = None,
    warn_before: str | None = None,
    lease: str = "5m",
    python: str | None = None,
    extras: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    default_groups: bool | None = None,
) -> Cluster:
    """Starts a cluster, locking and building whatever is missing. The options are `launcher up`'s.

    It returns once the cluster is ready, and the cluster ends when this process exits or, if that
    is killed, when its `lease` runs out. With `detach` it returns once the job is queued, and the
    cluster is on its own.
    """
    from launcher.lifecycle.submit import create, plan_cluster, submit

    notebook.show_progress()
    request = resolve_request(
        site,
        env=env and str(env),
        artifact=artifact and str(artifact),
        format=format,
        nodes=nodes,
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        time=time,
        account=account,
        partition=partition,
        ssh=ssh,
        workspace=workspace,
        build_on=build_on,
        storage=storage,
        storage_ca=storage_ca and str(storage_ca),
        image=image,
        registry=registry,
        namespace=namespace,
        context=context,
        secrets=secrets or None,
        service_account=service_account,
        pod_patch=pod_patch and str(pod_patch),
        head_cpus=head_cpus,
        head_gpus=head_gpus,
        head_memory=head_memory,
        route=route,
        size=size,
        idle_timeout=idle_timeout,
        max_restarts=max_restarts,
        warn_before=warn_before,
        python=python,
        extras=extras,
        groups=groups,
        default_groups=default_groups,
    )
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
    store = create(draft)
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
