"""The values that describe a cluster's state."""

from __future__ import annotations

import msgspec

from launcher.config.plan import Resources
from launcher.errors import ClusterError


class Ending(msgspec.Struct, frozen=True):
    state: str  # succeeded, failed or stopped
    cause: str  # command, down, idle, lease, failure, request, signal, or a scheduler's verdict
    exit_code: int
    message: str
    phase: str = ""
    node: str = ""
    note: str = ""


class Node(msgspec.Struct, frozen=True):
    """What Ray may hand out on one node. Sizes are in bytes."""

    name: str
    address: str
    cpus: int
    gpus: int
    heap: int
    object_store: int
    prefix: str
    notices: tuple[str, ...]
    id: str = ""  # its rank; for a node that `scale` added, ADDITION.RANK
    draining: bool = False
    holds: str = ""  # what keeps a draining node: tasks, actors or objects
    temp_dir: str = ""


class Status(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    site: str
    # queued, staging, starting, running, stopping, an ending's state, or unknown
    state: str
    reason: str = ""
    ending: Ending | None = None
    job: str = ""
    created: str
    environment: str
    resources: Resources
    command: tuple[str, ...]
    address: str = ""
    dashboard: str = ""
    nodes: tuple[Node, ...] = ()
    folder: str
    output: str
    ssh: str = ""  # the host that those folders are on, if not this one
    attempt: int = 1
    max_restarts: int = 0
    idle_timeout: int = 0  # in seconds; 0 is never
    deadline: float | None = None  # when its walltime ends, in seconds since 1970
    warned: bool = False
    pending: int = 0  # nodes that `scale` has asked for, and that have not joined yet
    events: tuple[str, ...] = ()  # restarts, and the nodes that have left

    def error(self) -> ClusterError | None:
        """Why the cluster ended, unless its command decided that or it had none to finish."""
        ending = self.ending
        if not ending or ending.cause == "command" or not ending.exit_code:
            return None
        summary, _, detail = ending.message.partition("\n")
        log = f"launcher logs {self.name}"
        if ending.cause != "failure":
            return ClusterError(f"{self.name} {summary}", detail=detail, log=log)
        phase = f" while {ending.phase}" if ending.phase else ""
        where = f" on {ending.node}" if ending.node else ""
        log += f" --node {ending.node}" if ending.node else " --job"
        return ClusterError(f"{self.name} failed{phase}{where}", detail=ending.message, log=log)
