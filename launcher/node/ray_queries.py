"""What is asked of a Ray that is up. Each function runs in a child of the agent."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from .attempt import publish
from .network import LOOPBACK, free_port

_SECONDS = 30
_NOT_WORK = ("memory", "object_store_memory")
# Ray Data's own actors, which go on calling themselves after the user's work has ended.
_HOUSEKEEPING = ("_StatsActor.", "AutoscalingRequester.", "_AutoscalingCoordinatorActor.")


def save_timeline() -> None:
    import ray

    ray.init(log_to_driver=False)
    # Workers report their events in batches, so read until two readings agree.
    events, previous = ray.timeline(), None
    deadline = time.monotonic() + 10
    while len(events) != previous and time.monotonic() < deadline:
        time.sleep(0.3)
        events, previous = ray.timeline(), len(events)
    publish(Path(sys.argv[1]), events)


def report_activity() -> None:
    """Publishes for how many seconds nothing has run."""
    publish(Path(sys.argv[2]), _quiet_seconds(sys.argv[1]))


def drain() -> None:
    """Has this node's raylet take no new work and end once it is idle. Reports what it holds."""
    from ray.core.generated import autoscaler_pb2, gcs_pb2

    gcs, own = _gcs(), bytes.fromhex(sys.argv[1])
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # the only one that a busy node accepts
    accepted, why = gcs.drain_node(own.hex(), reason, "launcher scale", 0)
    if not accepted:
        sys.exit(why)
    while True:
        time.sleep(1)
        nodes = [node for node in _state(gcs).node_states if node.node_id == own]
        activity = " ".join(text for node in nodes for text in node.node_activity)
        actors = gcs_pb2.ActorTableData.ALIVE, own
        if any((actor.state, actor.node_id) == actors for actor in _actors(gcs)):
            holds = "actors"
        elif "object_store_memory" in activity and "orkers" not in activity:
            holds = "objects"
        else:
            holds = "tasks"
        publish(Path(sys.argv[2]), holds)


def serve_clients() -> None:
    from ray._private import services
    from ray.util.client.server import proxier, server

    gcs, port = _gcs(), sys.argv[1]
    head = next(
        node for node in gcs.get_all_node_info(timeout=_SECONDS).values() if node.is_head_node
    )
    services.get_node_ip_address = lambda address=None: head.node_manager_address
    # Ray counts up from 23000 for each client's own server, as does every cluster on this host.
    proxier.ProxyManager._get_unused_port = lambda self, family=socket.AF_INET: free_port()
    sys.argv[1:] = [
        *(f"--address={os.environ['RAY_ADDRESS']}", f"--host={LOOPBACK}", f"--port={port}"),
        f"--runtime-env-agent-address=http://{head.node_manager_address}:{head.runtime_env_agent_port}",
        f"--node-id={head.node_id.hex()}",
    ]
    server.main()


def _quiet_seconds(dashboard: str) -> float:
    from ray.core.generated.autoscaler_pb2 import NodeStatus

    jobs = _get(f"{dashboard}/api/jobs/")
    # A driver that is merely connected is a job to Ray too, and may be a forgotten notebook.
    if any(job["submission_id"] and job["status"] in ("PENDING", "RUNNING") for job in jobs):
        return 0
    state = _state(_gcs())
    nodes = [node for node in state.node_states if node.status != NodeStatus.DEAD]
    if state.pending_resource_requests or any(map(_lends_resources, nodes)):
        return 0
    if all(node.status == NodeStatus.IDLE for node in nodes):
        return float(min(node.idle_duration_ms for node in nodes) / 1000)

    # Objects, or actors that hold no resources, keep a node from being idle in Ray's sense.
    query = f"{dashboard}/api/v0/tasks?limit=10000&detail=1&timeout={_SECONDS}"
    tasks = _get(query)["data"]["result"]["result"]
    work = [task for task in tasks if not (task["name"] or "").startswith(_HOUSEKEEPING)]
    if any(task["state"] not in ("FINISHED", "FAILED", "NIL") for task in work):
        return 0
    last = max((task["end_time_ms"] or 0 for task in work), default=0) / 1000
    idle = [node.idle_duration_ms / 1000 for node in nodes if node.status == NodeStatus.IDLE]
    return float(max(0, min([time.time() - last, *idle])))


def _lends_resources(node: Any) -> bool:
    total, free = node.total_resources, node.available_resources
    return any(free.get(name, 0) < total[name] for name in total if name not in _NOT_WORK)


def _gcs() -> Any:
    from ray._raylet import GcsClient

    return GcsClient(address=os.environ["RAY_ADDRESS"])


def _state(gcs: Any) -> Any:
    from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply

    reply = GetClusterResourceStateReply.FromString(gcs.get_cluster_resource_state(_SECONDS))
    return reply.cluster_resource_state


def _actors(gcs: Any) -> Any:
    import asyncio

    async def ask() -> Any:
        return await gcs.async_get_all_actor_info(actor_state_name="ALIVE", timeout=_SECONDS)

    return asyncio.run(ask()).values()


def _get(url: str) -> Any:
    path = os.environ.get("RAY_AUTH_TOKEN_PATH") if os.environ["RAY_AUTH_MODE"] == "token" else ""
    headers = {"Authorization": f"Bearer {Path(path).read_text()}"} if path else {}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers=headers), timeout=2 * _SECONDS) as answer:
        return json.load(answer)
