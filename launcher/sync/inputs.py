"""The inputs of a cluster that exists already: those that it has, and those that it is given."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from launcher.config.plan import Input
from launcher.errors import ClusterError
from launcher.state.store import ClusterStore
from launcher.sync.project import Project


def with_added(
    store: ClusterStore, held: Sequence[Input], shared: Sequence[str], local: Sequence[str]
) -> Sequence[Input]:
    """One that the cluster has already is fetched or copied anew."""
    if not (shared or local):
        return held
    from launcher.inputs.sources import merged, parse_inputs

    origin = store.plan.origin
    added = parse_inputs(shared, local, Path(origin.workdir) if origin and origin.workdir else None)
    has_cache = any(each.hub_folder for each in held) or not store.latest()[1].started
    if any(each.hub_folder for each in added) and not has_cache:
        raise ClusterError(
            f"{store.plan.name} has started without an hf:// input, and its processes would not "
            "know where to look for one",
            hint="a new cluster; or `hf download --local-dir DIR`, and --input DIR",
        )
    return merged([*held, *added])


def deliver(store: ClusterStore, project: Project) -> tuple[Input, ...]:
    """Sends what has changed in the project's inputs, and returns them as the site has them."""
    if not project.inputs:
        return ()
    from launcher.inputs.site_store import SiteStore

    with store.open_input_root() as shell:
        return project.inputs.deliver(SiteStore(shell, Path(store.plan.input_root)))
