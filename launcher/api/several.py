"""Waits for several clusters, or stops them. Trouble with one does not keep it from the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

from launcher.api.cluster import Cluster
from launcher.errors import ClusterError, LauncherError
from launcher.state.model import Status
from launcher.util.progress import log


def wait_all(
    clusters: Sequence[Cluster], stdout: BinaryIO | None = None, stderr: BinaryIO | None = None
) -> list[Status]:
    """Waits until every one of the clusters has ended. A failure is logged, and not raised.

    Args:
        clusters: What `get_all` or `ls` returned.
        stdout: A binary stream for their commands' standard output. It gets the whole output of
            one cluster after another, so nothing is interleaved.
        stderr: The same for their standard error.

    Returns:
        The last status of each, in the order given. It has no `ending` if the site was lost.
    """
    statuses = []
    for cluster in clusters:
        log.info("==> %s <==", cluster.reference)
        try:
            cluster.wait(stdout, stderr)
        except BrokenPipeError:  # nobody reads the output any more
            raise
        except (LauncherError, OSError) as error:
            log.warning("%s", error)
        statuses.append(cluster.status(or_unknown=True))
    return statuses


def down_all(clusters: Sequence[Cluster], *, force: bool = False) -> list[Status]:
    """Stops every one of the clusters, and waits until their nodes are released.

    Args:
        clusters: What `get_all` or `ls` returned.
        force: Whether to cancel their jobs at once, without first asking each head to stop.

    Returns:
        The final status of each, in the order given.

    Raises:
        ClusterError: Some could not be stopped. The others have been.
    """
    ended: dict[Cluster, Status] = {}
    problems = []
    # The newest go first, or a queued one would start on the nodes that an older one gives back.
    for cluster in sorted(clusters, key=lambda each: each._store.plan.created, reverse=True):
        try:
            status = cluster.down(force=force)
        except (LauncherError, OSError) as error:
            if len(clusters) == 1:
                raise
            problems.append(f"{cluster.reference}: {error}")
        else:
            ended[cluster] = status
            remark = "" if status.state == "stopped" else f" ({status.remark})"
            log.info("%s %s%s", status.reference, status.state, remark)
    if problems:
        message = f"{len(problems)} of the {len(clusters)} clusters could not be stopped"
        raise ClusterError(message, detail="\n".join(problems))
    return [ended[cluster] for cluster in clusters]
