"""The keys of the JSON that the agent reads and writes.

Clients of other releases read these files too, so a key may be added but never renamed.
"""

from __future__ import annotations

from typing import TypedDict


class NodeSize(TypedDict):
    cpus: int
    gpus: int
    memory: int  # in bytes


class Resources(NodeSize):
    """The size of each node, and of the cluster."""

    nodes: int
    time: int | None  # in seconds
    partition: str
    devices: list[str]  # the machine's GPUs, if all the nodes share one
    head: NodeSize | None  # if it differs from the workers
    custom: dict[str, int]  # Ray's custom resources
    object_store: int  # in bytes; 0 if the node chooses


class LiveLayout(TypedDict):
    roots: list[str]
    marker: str
    files: dict[str, str]
    scripts: dict[str, str]


class Project(TypedDict):
    name: str
    relative: str
    live: LiveLayout | None


class Plan(TypedDict):
    """The keys of plan.json that the agent reads. launcher/config/plan.py defines them all."""

    name: str
    queued: bool
    resources: Resources
    command: list[str]
    workdir: str
    auth: bool
    timeline: bool
    interface: str
    start_timeout: int
    lost_timeout: int
    snapshot: bool
    variables: dict[str, str]
    projects: list[Project]
    storage: str
    idle_timeout: int
    lease: int
    warn_before: int
    max_restarts: int
    one_host: bool
    end_time_variable: str
    devices_variable: str
    step_variables: str


class Secrets(TypedDict):
    token: str  # for Ray
    key: str  # for the head's port
    environment: dict[str, str]
    storage_ca: str


class WorkerJob(TypedDict):
    """addition.json, which describes a job that `scale` has added."""

    attempt: int  # the number of the attempt that its nodes join
    first: int  # the position of its first node among all those on one host


class StartRequest(TypedDict):
    """What the agent sends to the process that runs `ray start`, once it knows the addresses."""

    flags: list[str]
    variables: dict[str, str]  # those that were not known when the process was started
    address: str
    temp_dir: str
    dashboard_home: str
    report: str  # the file for the dashboard's address and the node's ID
    gcs_report: str  # the file for the GCS's address


class RayShare(TypedDict):
    """What Ray may hand out on one node. Sizes are in bytes."""

    cpus: int
    gpus: int
    heap: int
    object_store: int


class NodeFacts(RayShare):
    """What a node reports about itself once its Ray is up."""

    name: str
    address: str
    prefix: str  # where the environment is staged
    temp_dir: str
    notices: list[str]


class ListedNode(NodeFacts):
    """A node of a running cluster."""

    id: str


class ListedWorker(ListedNode):
    draining: bool
    holds: str  # what keeps a draining node from leaving


class DepartedNode(TypedDict):
    id: str
    name: str
    why: str


class MemberList(TypedDict):
    """members.json."""

    nodes: list[ListedNode]  # the head, and then a ListedWorker for each worker
    left: list[DepartedNode]
    unwanted: list[str]  # the IDs of the nodes that were told to drain


class Ready(MemberList):
    """ready.json."""

    address: str
    dashboard: str
    ray: str
    python: str
    deadline: float | None
