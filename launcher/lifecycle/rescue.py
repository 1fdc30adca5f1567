"""Pulls the results that have no place to outlive their pods, while the head waits for that."""

from __future__ import annotations

import socket
from contextlib import closing

from launcher.errors import LauncherError
from launcher.state.head_client import ask
from launcher.state.store import ClusterStore
from launcher.util.progress import log


def rescue(store: ClusterStore) -> bool:
    """Returns whether this client has had its turn. Another may be pulling already."""
    from launcher.lifecycle.pull import Pull  # imported late, since few watchers ever need it

    if store.other_owner:
        return True
    try:
        link, answer = ask(store.head_route(), "its results", do="rescue")
    except LauncherError:
        return False
    with closing(link):
        if not answer["is_granted"]:
            return False
        log.info("Pulling the results of %s, which would go with its pods", store.plan.name)
        link.send_heartbeats(store.plan.lost_timeout)
        try:
            pull = Pull(store, store.plan.name, [], None)
            pull.run("keep both")
            link.send_message(pulled_to=f"{pull.folder.resolve()} on {socket.gethostname()}")
        except (LauncherError, OSError) as error:  # the ending names what was lost
            log.warning("%s", error)
    return True
