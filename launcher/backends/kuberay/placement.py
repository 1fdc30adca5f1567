"""The part of a plan that only Kubernetes needs."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from launcher.config.plan import Plan


class Placement(msgspec.Struct, frozen=True, kw_only=True):
    """Where on Kubernetes a cluster is. It is stored as `Plan.backend_data`."""

    server: str
    context: str
    context_was_named: bool = False  # if not, any later login to the server will do
    owner: str = ""
    namespace: str
    # It is unique, and begins the name of each of the cluster's objects but the RayCluster.
    resource_prefix: str = msgspec.field(name="stem")
    image: str
    # The folder for the results, on the user's PVC or on the cluster's own.
    persistent_dir: str = msgspec.field(default="", name="lasting")
    claim: str = ""  # the name of the cluster's own PVC, if it has one
    shared: tuple[str, ...] = ()  # where the user's PVCs are mounted for writing
    gathers: bool = False  # whether the head collects every node's results; earlier ones did not
    open_dashboard: bool = False  # whether a Route or a Gateway may lead to the dashboard
    route: str = ""
    run: int = 0  # which use of its name this is; earlier releases did not count


def placement_of(plan: Plan) -> Placement:
    return msgspec.convert(plan.backend_data, Placement)


def placed(plan: Plan, placement: Placement) -> Plan:
    return replace(plan, backend_data=msgspec.to_builtins(placement))
