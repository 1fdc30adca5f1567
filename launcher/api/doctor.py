"""`doctor`: finds out what would stop `up` at a site, before anyone waits in its queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from launcher.backends.registry import backend_for
from launcher.diagnostics.checklist import Check, run_checks
from launcher.diagnostics.context import CheckContext
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.submit import plan_cluster
from launcher.lifecycle.trial import trial_cluster

__all__ = ["Check", "doctor"]


def doctor(
    *,
    site: str | Path | None = None,
    deep: bool = False,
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
    ssh: str | bool | None = None,
    workspace: str | None = None,
    image: str | None = None,
    registry: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    size: str | None = None,
    python: str | None = None,
    extras: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    default_groups: bool | None = None,
    on_check: Callable[[Check], None] | None = None,
) -> list[Check]:
    """Checks a site for the `up` that has these options. `deep` adds a short job on its nodes.

    A check that fails is a result, and only an option that cannot be understood is raised.
    `on_check` gets each result as soon as it is known.
    """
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
        image=image,
        registry=registry,
        namespace=namespace,
        context=context,
        size=size,
        python=python,
        extras=extras,
        groups=groups,
        default_groups=default_groups,
    )
    request.require_host()
    request.refuse_foreign_options()
    context_of_checks = CheckContext(request, deep, plan_cluster, trial_cluster)
    return run_checks(backend_for(request).checks(context_of_checks), on_check)
