"""Reads what Ray is waiting for, for the autoscaler."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ..host.children import Child, Children
from ..host.context import NodeContext
from ..protocol import ray_internals
from ..protocol.errors import NodeError
from ..protocol.files import load, publish
from ..protocol.schema import Bundle, Demand, Gang, RayNodeState
from ..scaling.packing import is_of_placement_group
from .dashboard_api import TIMEOUT_SECONDS
from .ray_node import agent_command
from .ray_queries import NODE_STATUS, STATE_REPLY, connect_to_gcs, resource_state

_UNSUPPORTED_CODE = 3
_FRESH_SECONDS = 10
# Without Ray's own autoscaler of version 2, `request_resources` writes to this key.
_REQUEST_KEY = b"autoscaler_resource_request"
_LABEL_IS_IN = 1


class DemandReader:
    """Keeps a child running `report_demand`, so that the agent itself never imports Ray."""

    def __init__(self, context: NodeContext, children: Children, env: dict[str, str]) -> None:
        self._file = context.socket_dir / "demand.json"
        self._children = children
        self._env = env
        self._child: Child | None = None

    def latest(self) -> Demand | None:
        """Returns None while there is no fresh report. Raises NodeError if the child has ended."""
        if not self._child:
            argv = agent_command("demand", str(self._file))
            self._child = self._children.spawn(argv, env=self._env)
        if self._child.code == _UNSUPPORTED_CODE:
            raise NodeError("this Ray does not tell its demand; the head's log says what it lacks")
        if self._child.code is not None:
            self._child = None
            raise NodeError("Ray's demand could not be read; the head's log says why")
        demand: Demand | None = load(self._file)
        return demand if demand and time.time() < demand["time"] + _FRESH_SECONDS else None


def report_demand() -> None:
    """Publishes a `Demand` every second, to the file that the argument names."""
    otherwise = "the cluster is not autoscaled"
    gcs = connect_to_gcs("get_cluster_resource_state", "internal_kv_get", otherwise=otherwise)
    if gcs is None or not ray_internals.require(STATE_REPLY, NODE_STATUS, otherwise=otherwise):
        sys.exit(_UNSUPPORTED_CODE)
    while True:
        publish(Path(sys.argv[1]), _demand(gcs))
        time.sleep(1)


def _demand(gcs: Any) -> Demand:
    state = resource_state(gcs)
    status = ray_internals.get(NODE_STATUS)
    pending = [_bundle(each.request, each.count) for each in state.pending_resource_requests]
    requested = [
        _bundle(each.request, each.count)
        for constraint in state.cluster_resource_constraints
        for each in constraint.resource_requests
    ]
    stored = json.loads(gcs.internal_kv_get(_REQUEST_KEY, None, TIMEOUT_SECONDS) or "[]")
    for amounts, count in Counter(tuple(sorted(each.items())) for each in stored).items():
        requested.append({"resources": _positive(dict(amounts)), "selector": [], "count": count})
    return {
        "time": time.time(),
        "nodes": [_node(node, status) for node in state.node_states if node.status != status.DEAD],
        # A task in a placement group waits for that group, and no node would help it.
        "pending": [b for b in pending if not any(map(is_of_placement_group, b["resources"]))],
        "gangs": [_gang(gang) for gang in state.pending_gang_resource_requests],
        "requested": requested,
    }


def _node(node: Any, status: Any) -> RayNodeState:
    return {
        "id": node.node_id.hex(),
        "is_head": "node:__internal_head__" in node.total_resources,
        "total": dict(node.total_resources),
        "free": dict(node.available_resources),
        "labels": dict(getattr(node, "labels", {})),  # older Rays lack the fields for labels
        "gangs": list(getattr(node, "dynamic_labels", ())),
        "idle_seconds": node.idle_duration_ms / 1000 if node.status == status.IDLE else 0,
    }


def _bundle(request: Any, count: int = 1) -> Bundle:
    # Any further selectors are fallbacks, which Ray tries only on the nodes that it has.
    selectors = list(getattr(request, "label_selectors", []))[:1]
    return {
        "resources": _positive(dict(request.resources_bundle)),
        "selector": [
            (each.label_key, each.operator == _LABEL_IS_IN, list(each.label_values))
            for selector in selectors
            for each in selector.label_constraints
        ],
        "count": count,
    }


def _gang(gang: Any) -> Gang:
    choices = getattr(gang, "bundle_selectors", [])
    requests = choices[0].resource_requests if choices else gang.requests
    constraints = [each for request in requests for each in request.placement_constraints]
    apart = [each.anti_affinity for each in constraints if each.HasField("anti_affinity")]
    strategy = ""
    if apart:
        strategy = "spread"
    elif any(each.HasField("affinity") for each in constraints):
        strategy = "pack"
    bundles = [_bundle(request) for request in requests]
    return {"bundles": bundles, "strategy": strategy, "name": apart[0].label_name if apart else ""}


def _positive(resources: dict[str, float]) -> dict[str, float]:
    return {name: amount for name, amount in resources.items() if amount > 0}
