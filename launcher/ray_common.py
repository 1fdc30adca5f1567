"""The five functions of Shakudo's `ray_common`, for the site that the settings name.

A worker is any node other than the head, and the head has the same size as a worker. Each function
that returns a cluster also connects this process to it, so that Ray can be used at once. If this
process has another version of Python or Ray than the cluster, it logs a warning instead.
"""

from __future__ import annotations

from typing import Any

import launcher
from launcher.api import ray_driver
from launcher.api.cluster import Cluster, unnamed_node_count
from launcher.backends.registry import backend_for
from launcher.build.lock.locking import checked_lock
from launcher.config.request import Request
from launcher.errors import BuildError, ClusterError, ConfigError, VersionError
from launcher.lifecycle.request import chosen_site, resolve_request
from launcher.staging.environment import Needs, Source
from launcher.state.model import Node
from launcher.util.progress import log
from launcher.util.units import GIB, MIB, show_size

__all__ = [
    "find_ray_workers",
    "get_ray_cluster",
    "initialize_ray_cluster",
    "quickstart_ray",
    "stop_ray_cluster",
]

_started: list[Cluster] = []  # the cluster that this process last started, if any
_in_use: list[Cluster] = []  # the cluster that was last returned to the caller, if any


def quickstart_ray(num_workers: int, size: str) -> Cluster:
    """Starts a cluster whose nodes have a named size, and connects to it.

    A cluster that this process started earlier through this module is stopped first.

    Args:
        num_workers: The number of nodes besides the head.
        size: The size of each node, such as `small`. `launcher sites SITE` lists the sizes.

    Returns:
        The cluster, once every node has joined.

    Raises:
        ConfigError: An argument or a setting is not valid.
        RequestError: The site cannot give what was asked for.
        ClusterError: The cluster failed to start.
    """
    return _start(num_workers, size=size)


def initialize_ray_cluster(
    num_workers: int = 2,
    cpu_core_per_worker: int | None = None,
    ram_gb_per_worker: float | None = None,
    n_gpus: int = 0,
    use_existing: bool = False,
) -> Cluster:
    """Starts a cluster with the given CPUs, memory and GPUs on each node, and connects to it.

    A cluster that this process started earlier through this module is stopped first, unless
    `use_existing` is set.

    Args:
        num_workers: The number of nodes besides the head.
        cpu_core_per_worker: The CPUs of each node. It is ignored if `n_gpus` is set. Default: from
            the settings or the site.
        ram_gb_per_worker: The memory of each node, in GiB. It is ignored if `n_gpus` is set.
            Default: from the settings or the site.
        n_gpus: The GPUs of each node.
        use_existing: Whether to connect to the live cluster, and add workers until it has
            `num_workers`. If there is none, a new one is started, unless `num_workers` is 0.

    Returns:
        The cluster, once every node has joined.

    Raises:
        ConfigError: An argument is not valid, or the existing cluster's nodes have another size.
        RequestError: The site cannot give what was asked for.
        ClusterError: The cluster failed to start. With `use_existing`, it is also raised if there
            are several live clusters, or if there is none and `num_workers` is 0.
    """
    _check_count("num_workers", num_workers)
    cpus = None if n_gpus else cpu_core_per_worker
    memory_mib = None
    if ram_gb_per_worker is not None and not n_gpus:
        memory_mib = round(ram_gb_per_worker * GIB / MIB)
    # A caller who asks for no workers means to reconnect, and would not expect a new cluster.
    cluster = _existing(required=not num_workers) if use_existing else None
    if not cluster:
        memory = None if memory_mib is None else f"{memory_mib}M"
        return _start(num_workers, cpus=cpus, memory=memory, gpus=n_gpus)
    actual = cluster.status().resources
    if (
        cpus not in (None, actual.cpus)
        or memory_mib not in (None, actual.memory // MIB)
        or n_gpus > actual.gpus
    ):
        raise ConfigError(
            f"each node of {cluster.name} has {actual.cpus} CPUs, {actual.gpus} GPUs and "
            f"{show_size(actual.memory)}, which is not what was asked for",
            hint="pass the arguments that started it, or call get_ray_cluster()",
        )
    return _connect_and_grow(cluster, max(0, 1 + num_workers - unnamed_node_count(cluster)))


def get_ray_cluster(extra_workers: int = 0) -> Cluster:
    """Connects to the live cluster, and optionally adds workers to it.

    Args:
        extra_workers: The number of workers to add. They have the size of the existing ones.

    Returns:
        The cluster that this process last used, or else the site's only live one. A cluster that
        runs a command is never chosen.

    Raises:
        ConfigError: `extra_workers` is not a whole number of 0 or more.
        ClusterError: There is no live cluster, or there are several.
    """
    _check_count("extra_workers", extra_workers)
    cluster = _existing(required=True)
    assert cluster
    return _connect_and_grow(cluster, extra_workers)


def find_ray_workers() -> list[Node]:
    """Lists the running workers.

    Returns:
        The workers of the cluster that this process last used. If that has ended or there is
        none, the workers of all the site's live clusters that run no command.
    """
    return [node for cluster in _live() for node in cluster.nodes()[1:]]


def stop_ray_cluster(ray_cluster: Cluster) -> None:
    """Stops a cluster and releases its nodes.

    Args:
        ray_cluster: A cluster that another function of this module returned.
    """
    ray_cluster.down()


def _start(workers: int, **shape: Any) -> Cluster:
    _check_count("num_workers", workers)
    request = resolve_request(None, nodes=workers + 1, **shape)
    # Check the request before stopping the old cluster, so that a typo does not destroy it.
    backend_for(request).resolve_resources(request, dry_run=True)
    connectable = _may_be_able_to_connect(request)
    while _started:
        _started.pop().down()
    cluster = launcher.up(nodes=workers + 1, **shape)
    _started.append(cluster)
    _in_use[:] = [cluster]
    return _connect_and_grow(cluster, 0) if connectable else cluster


def _may_be_able_to_connect(request: Request) -> bool:
    """Returns False, with a warning, if the lock file shows that the versions will not match.

    This tells the user before the wait in the queue.
    """
    try:
        if spec := Source.of(request, Needs()).spec:
            lock = checked_lock(spec)
            ray_driver.require_match(spec.name, lock.ray or "", lock.python or "")
    except VersionError as error:
        log.warning("this process will not be able to connect: %s", error)
        return False
    except BuildError:
        pass  # there is no lock file yet, so the versions are checked on connecting
    return True


def _connect_and_grow(cluster: Cluster, extra_workers: int) -> Cluster:
    _in_use[:] = [cluster]
    try:
        cluster.connect(sync=False)  # programs that were written for this name expect no refusal
    except VersionError as error:
        log.warning("the cluster is up, but this process cannot connect to it: %s", error)
    if extra_workers:
        cluster.scale(unnamed_node_count(cluster) + extra_workers)
    return cluster


def _existing(required: bool) -> Cluster | None:
    found = _live()
    if len(found) > 1:
        raise ClusterError(
            "there are several clusters: " + ", ".join(cluster.name for cluster in found),
            hint="launcher.get(NAME).connect()",
        )
    if required and not found:
        raise ClusterError("there is no live cluster", hint="quickstart_ray() starts one")
    return next(iter(found), None)


def _live() -> list[Cluster]:
    return _usable(_in_use) or _usable(launcher.ls(chosen_site()))


def _usable(clusters: list[Cluster]) -> list[Cluster]:
    """Leaves out the clusters that are ending, and batch jobs, which end with their command."""
    usable = []
    for cluster in clusters:
        status = cluster.status(or_unknown=True)
        if not (status.ending or status.command or status.state == "stopping"):
            usable.append(cluster)
    return usable


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ConfigError(f"{name} must be a whole number, 0 or more, not {value!r}")
