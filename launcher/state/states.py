"""The states of a cluster, and the moves between them. docs/lifetime.md draws the same."""

from __future__ import annotations

from typing import Literal, get_args

EndState = Literal["succeeded", "failed", "stopped"]
# `unknown` is no state of the cluster itself, but a client's word for one that it cannot tell.
State = Literal["queued", "staging", "starting", "running", "stopping", "unknown", EndState]

# Within one attempt. A client may miss the states in between.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    "queued": ("staging", "stopping"),
    "staging": ("starting", "stopping"),
    "starting": ("running", "stopping"),
    "running": ("stopping",),
    # An attempt that is followed by another leaves the cluster queued.
    "stopping": ("queued", *get_args(EndState)),
}
