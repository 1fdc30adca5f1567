"""The head's list of its workers: those that it began with, and those that came and went."""

from __future__ import annotations

import itertools
import threading
from contextlib import suppress
from typing import Any

from .wire import Link


class Member:
    """A worker, as the head sees it. `id` is its rank; for an added one, ADDITION.RANK."""

    def __init__(self, link: Link, id: str, name: str, via: str) -> None:
        self.link, self.id, self.name = link, id, name
        self.via = via  # which of the head's addresses it reached
        self.facts: dict[str, Any] | None = None
        self.gone = ""
        self.last_words = ""
        self.draining = False
        self.holds = ""  # what keeps it from going, while it drains
        self.answered = False

    @property
    def is_vital(self) -> bool:
        """Whether the cluster fails without it."""
        return self.id.isdigit() and not self.draining

    def send_message(self, **news: object) -> None:
        with suppress(OSError):
            self.link.send_message(**news)

    def receive_message(self, message: dict[str, Any]) -> None:
        self.facts = message.get("facts", self.facts)
        self.holds = message.get("holds", self.holds)
        self.last_words = message.get("leaving", self.last_words)
        self.answered = self.answered or "present" in message


class Members:
    def __init__(self, head_name: str) -> None:
        self._head_name = head_name
        self._by_id: dict[str, Member] = {}
        self._news: dict[str, object] = {}  # all that the workers were told, for latecomers
        self._unwanted: set[str] = set()
        self._lock = threading.Lock()
        self.changed = threading.Event()

    def get(self, rank: int) -> Member | None:
        return self._by_id.get(str(rank))

    def all(self) -> list[Member]:
        return list(self._by_id.values())

    def admit(self, member: Member) -> None:
        with self._lock:
            # A scheduler may put an added node on a host that has one already.
            taken = {self._head_name, *(other.name for other in self.all() if not other.gone)}
            names = (f"{member.name}+{count}" for count in itertools.count(1))
            if member.name in taken:
                member.name = next(name for name in names if name not in taken)
            self._by_id[member.id] = member
            member.draining = member.id in self._unwanted
            member.link.send_message(**self._news, **({"drain": 0} if member.draining else {}))

    def send_message(self, **news: object) -> None:
        with self._lock:
            self._news.update(news)
            for member in self._by_id.values():
                member.send_message(**news)

    def drain(self, ids: list[str], seconds: float | None) -> None:
        """One that has not joined yet is sent away when it does."""
        with self._lock:
            self._unwanted.update(ids)
            for member in filter(None, map(self._by_id.get, ids)):
                member.draining = True
                member.send_message(drain=seconds)
        self.changed.set()

    def call_roll(self) -> None:
        for member in self.all():
            member.answered = False
            member.send_message(roll_call=True)

    def all_answered(self) -> bool:
        return all(member.answered or not member.is_vital for member in self.all())

    def listing(self, head: dict[str, Any]) -> dict[str, Any]:
        nodes, left = [head], []
        for member in self.all():
            if member.gone:
                why = member.last_words or f"was lost: {member.gone}"
                left.append({"id": member.id, "name": member.name, "why": why})
            elif member.facts:
                state = {"id": member.id, "draining": member.draining, "holds": member.holds}
                nodes.append({**member.facts, "name": member.name, **state})
        nodes.sort(key=lambda node: [len(node["id"].split(".")), *map(int, node["id"].split("."))])
        return {"nodes": nodes, "left": left, "unwanted": sorted(self._unwanted)}
