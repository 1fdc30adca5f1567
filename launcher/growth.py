"""What has become of the nodes that `scale` asked for, as the cluster's files tell it."""

from __future__ import annotations

from typing import Any

from launcher.node.attempt import Attempt
from launcher.record import Addition, Record, additions_of

Members = dict[str, Any]


def news(record: Record, members: Members, over: bool) -> tuple[int, list[str]]:
    """How many are still to come, and a line for each node that has left or failed to come."""
    events = [f"{node['name']} {node['why']}" for node in members.get("left", ())]
    pending = 0
    for addition, absent in awaited(record, members):
        coming, failures = _fates(addition, absent)
        pending, events = pending + len(coming), events + failures
    return 0 if over else pending, events


def awaited(record: Record, members: Members) -> list[tuple[Addition, list[str]]]:
    """This attempt's additions, each with the ids that the head has never heard of."""
    heard = {node.get("id") for key in ("nodes", "left") for node in members.get(key, ())}
    heard.update(members.get("unwanted", ()))
    own = (each for each in additions_of(record) if each.about["attempt"] == record.number)
    return [(each, ids) for each in own if (ids := [id for id in each.ids if id not in heard])]


def still_coming(addition: Addition, absent: list[str]) -> list[str]:
    return _fates(addition, absent)[0]


def _fates(addition: Addition, absent: list[str]) -> tuple[list[str], list[str]]:
    signs, coming, failures = addition.look(), [], []
    if not signs.started:
        if signs.outcome and signs.outcome.kind != "stopped":
            failures.append(f"the added nodes will not come: {signs.outcome.message}")
        return [] if signs.outcome else absent, failures
    folders = [Attempt(addition.node_folder(id)) for id in absent]
    files = [file for each in folders for file in (each.outcome_file, each.folder / "name")]
    texts = addition.host.read(*files)
    for id, folder, text, name in zip(absent, folders, texts[::2], texts[1::2], strict=True):
        outcome = folder.parse_outcome(text) if text else signs.outcome
        if not outcome:
            coming.append(id)
        elif not signs.outcome or signs.outcome.kind != "stopped":
            node = (name or b"").decode().strip() or "an added node"
            failures.append(f"{node} did not join: " + "\n  ".join(outcome.message.splitlines()))
    return coming, failures
