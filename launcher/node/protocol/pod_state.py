"""A cluster's small files as the keys of one ConfigMap, which its head and its clients share."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Optional

from .folders import AttemptFolder, ClusterFolder
from .outcome import Outcome, parse_outcome
from .pod_layout import CLUSTER

# The outcome that a client has set. It holds for the latest attempt, and forbids another.
CLAIM = "claim"
HANDOVERS = "handovers"  # how many heads were deleted before the cluster was ready
State = Dict[str, str]
Change = Mapping[str, Optional[str]]  # None removes a key


def key_of(path: Path) -> str:
    """Returns the key for a file in the cluster's folder."""
    return ".".join(path.parts[len(CLUSTER.parts) :])


def latest_attempt(state: State) -> AttemptFolder:
    return ClusterFolder(CLUSTER).attempt(1 + sum(key.endswith(".again") for key in state))


def outcome_text(state: State, attempt: AttemptFolder) -> str | None:
    """Returns the outcome of an attempt that counts, which is the head's or a client's."""
    heads = state.get(key_of(attempt.outcome))
    if CLAIM not in state or attempt.number != latest_attempt(state).number:
        return heads
    # The head reports an exit only if it had heard of no stop, so the exit came first.
    outcome = as_outcome(heads)
    return heads if outcome and outcome.exited_by_itself else state[CLAIM]


def as_outcome(text: str | None) -> Outcome | None:
    return parse_outcome(None if text is None else text.encode())


def update(
    get: Callable[[], Any], patch: Callable[[Any], bool], change_for: Callable[[State], Change]
) -> State:
    """Applies the change that the present state calls for, and returns the new state.

    `get` returns the ConfigMap. `patch` returns False if the server finds that another writer
    came in between, and the change is then worked out again.
    """
    while True:
        config_map = get()
        state = config_map.get("data") or {}
        change = change_for(state)
        version = {"resourceVersion": config_map["metadata"]["resourceVersion"]}
        if not change or patch({"metadata": version, "data": change}):
            return {key: text for key, text in {**state, **change}.items() if text is not None}
