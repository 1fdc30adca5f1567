"""The five functions of Shakudo's `ray_common`, on any site. The site comes from the settings.

Workers are the nodes beside the head, which has the same size. Each function that gives a cluster
also connects this process to it, so that Ray can be used at once.
"""

from __future__ import annotations

from typing import Any

import launcher
from launcher.api import ray_driver
from launcher.api.cluster import Cluster, status_if_reachable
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

_started: list[Cluster] = []  # by this process
_in_use: list[Cluster] = []


def quickstart_ray(num_workers: int, size: str) -> Cluster:
    """Starts a head and `num_workers` workers of a size that `launcher sites SITE` lists."""
    return _start(num_workers, size=size)


def initialize_ray_cluster(
    num_workers: int = 2,
    cpu_core_per_worker: int | None = None,
    ram_gb_per_worker: float | None = None,
    n_gpus: int = 0,
    use_existing: bool = False,
) -> Cluster:
    """Starts a cluster, in place of any that this process has started through this module.

    With GPUs, the site decides the CPUs and the memory. With `use_existing` it connects to the
    live cluster, if there is one, and grows that to `num_workers` if it has fewer.
    """
    _check_count("num_workers", num_workers)
    cpus = None if n_gpus else cpu_core_per_worker
    memory = None if n_gpus or ram_gb_per_worker is None else round(ram_gb_per_worker * GIB / MIB)
    # With no workers asked for, the wish is to reconnect, and a new cluster would be a surprise.
    if not use_existing or not (cluster := _existing(required=not num_workers)):
        return _start(
            num_workers, cpus=cpus, memory=None if memory is None else f"{memory}M", gpus=n_gpus
        )
    has = cluster.status().resources
    if cpus not in (None, has.cpus) or memory not in (None, has.memory // MIB) or n_gpus > has.gpus:
        raise ConfigError(
            f"each node of {cluster.name} has {has.cpus} CPUs, {has.gpus} GPUs and "
            f"{show_size(has.memory)}, which is not what was asked for",
            hint="the arguments that started it, or get_ray_cluster()",
        )
    return _join(cluster, max(0, 1 + num_workers - _node_count(cluster)))


def get_ray_cluster(extra_workers: int = 0) -> Cluster:
    """Connects to the live cluster, and adds `extra_workers` of the size that it has."""
    _check_count("extra_workers", extra_workers)
    cluster = _existing(required=True)
    assert cluster
    return _join(cluster, extra_workers)


def find_ray_workers() -> list[Node]:
    """The workers that run: those of the cluster in use, or else of all the site's live ones."""
    return [node for cluster in _live() for node in cluster.nodes()[1:]]


def stop_ray_cluster(ray_cluster: Cluster) -> None:
    """Stops the cluster and releases its nodes."""
    ray_cluster.down()


def _start(workers: int, **shape: Any) -> Cluster:
    _check_count("num_workers", workers)
    request = resolve_request(None, nodes=workers + 1, **shape)
    # The request is checked first, so that a mistake in it does not cost the old cluster.
    backend_for(request).resolve_resources(request, dry_run=True)
    connectable = _foresee_connection(request)
    while _started:
        _started.pop().down()
    _started.append(cluster := launcher.up(nodes=workers + 1, **shape))
    _in_use[:] = [cluster]
    return _join(cluster, 0) if connectable else cluster


def _foresee_connection(request: Request) -> bool:
    """Warns before the wait in a queue, if the environment's lock already tells."""
    try:
        if spec := Source.of(request, Needs()).spec:
            lock = checked_lock(spec)
            ray_driver.require_match(spec.name, lock.ray or "", lock.python or "")
    except VersionError as error:
        log.warning("this process will not be able to connect: %s", error)
        return False
    except BuildError:
        pass  # it is not locked yet
    return True


def _join(cluster: Cluster, more: int) -> Cluster:
    _in_use[:] = [cluster]
    try:
        cluster.connect()
    except VersionError as error:
        log.warning("the cluster is up, but this process cannot connect to it: %s", error)
    if more:
        cluster.scale(_node_count(cluster) + more)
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
    def of(clusters: list[Cluster]) -> list[Cluster]:
        # One that runs a command is a batch job, and no place for a notebook's work.
        statuses = zip(clusters, map(status_if_reachable, clusters), strict=True)
        return [c for c, s in statuses if not (s.ending or s.command or s.state == "stopping")]

    return of(_in_use) or of(launcher.ls(chosen_site()))


def _node_count(cluster: Cluster) -> int:
    status = cluster.wait_until_ready()
    return sum(not node.draining for node in status.nodes) + status.pending


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ConfigError(f"{name} must be a whole number, 0 or more, not {value!r}")
