"""Where a cluster's state is kept. docs/formats.md has the layout of its files."""

from __future__ import annotations

import copy
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from launcher.config.plan import Plan
from launcher.hosts import Host, Shell
from launcher.node.protocol.attempt import Attempt, Outcome
from launcher.node.protocol.constants import RELEASED, unused_name
from launcher.state.head_client import Route
from launcher.state.model import Allocation, AttemptState, Ending, Members, Ready, Secrets
from launcher.util.files import encode_json

T = TypeVar("T")
StoreT = TypeVar("StoreT", bound="ClusterStore")


class SiteRoot(NamedTuple):
    """The folder in which a site keeps its artifacts and clusters."""

    host: Host
    path: Path


class Period(NamedTuple):
    """When an attempt's job ran, in seconds since 1970."""

    start: float
    end: float | None  # None while it runs

    @property
    def seconds(self) -> float:
        # The site's clock may be ahead of this machine's.
        return max(0, (self.end or time.time()) - self.start)


class LogGap(Exception):
    """A log was kept only from `offset` on."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class ClusterStore(ABC):
    """The state of one cluster, as small files that its nodes and its clients share.

    A store stands for one attempt at a time, until `advance_to_latest_attempt` moves it on.
    Subclasses say where the files really are.
    """

    ssh = ""  # the host that the files are on, if ssh is the way there
    poll_factor = 1.0  # how many times more slowly than a local file they are polled

    def __init__(self, folder: Path, working_copy: Path) -> None:
        self.folder = folder
        self.working_copy = working_copy  # the nodes' copy of the working folder, if they get one
        self._cache: dict[Path, bytes] = {}
        self._periods: dict[tuple[int, bool], Period | None] = {}
        self._select_attempt(1)

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @property
    @abstractmethod
    def location(self) -> str:
        """Where the state is kept, in words for the user."""

    @property
    @abstractmethod
    def name_slot(self) -> tuple[str, str]:
        """A key that is the same for every use of one name at one site."""

    @property
    @abstractmethod
    def run_number(self) -> int:
        """Which use of its name this is, from 1. It is 0 if the record does not say."""

    @property
    @abstractmethod
    def site_root(self) -> SiteRoot | None:
        """The site's folder that holds this cluster, if it is kept in one."""

    @abstractmethod
    def job_ids(self) -> list[str]:
        """The scheduler's ids of all its jobs: those of its restarts and added nodes too."""

    @abstractmethod
    def read_period(self, is_over: bool) -> Period | None:
        """When this attempt ran, which has started. It is None if the record does not say."""

    @abstractmethod
    def secrets(self) -> Secrets: ...

    @abstractmethod
    def read_files(self, *files: Path) -> list[bytes | None]:
        """Reads small files, in the order given. A missing one is None."""

    @abstractmethod
    def write_file(self, file: Path, data: bytes) -> None: ...

    @abstractmethod
    def read_log(self, file: Path, offset: int, limit: int) -> bytes:
        """Reads part of a log. Raises LogGap if that part was not kept."""

    @abstractmethod
    def job_log(self, attempt: Attempt) -> Path:
        """The log that `launcher logs --job` shows."""

    @abstractmethod
    def job_log_tail(self, lines: int) -> str:
        """The end of what the scheduler and the job script printed, if there are such."""

    @abstractmethod
    def set_outcome_if_unset(self, outcome: Outcome) -> None:
        """Records why the attempt is ending, unless somebody else has."""

    @abstractmethod
    def renew_lease(self) -> None: ...

    @abstractmethod
    def head_route(self, job_variable: str = "") -> Route:
        """The way to the head's agent. Raises ClusterError if the head has not started.

        An ssh to the head's node sends the job's id in `job_variable`, as some sites require.
        """

    @abstractmethod
    def shell(self) -> Shell:
        """A shell that can see the results and the working folder."""

    @abstractmethod
    def without_deadline(self) -> AbstractContextManager[None]:
        """Inside this block, a lost connection is retried without a time limit."""

    @abstractmethod
    def discard(self) -> None:
        """Removes the state of a cluster whose job was refused, logs and all."""

    def read_node_files(self, *files: Path) -> list[bytes]:
        """Reads small files that nodes keep rewriting. A missing one is empty."""
        return [data or b"" for data in self.read_files(*files)]

    def saved_results(self, wanted: Sequence[str]) -> dict[str, bytes] | None:
        """The results themselves, by name. It is None while `shell` can see them."""
        return None

    def lost_ray_results(self) -> list[str]:
        """The folders in ~/ray_results that its nodes wrote, if no shell can see them any more."""
        return []

    def holds_objects(self) -> bool:
        """Whether `dispose` has anything to remove."""
        return False

    def dispose(self) -> None:
        """Removes what an ended cluster still holds at the site. Its logs stay readable."""
        return

    def request_stop(self) -> None:
        """Records that the user wants the cluster to stop."""
        if not self.read_state().finished:
            self.set_outcome_if_unset(Outcome("stopped", 0))

    @property
    def is_on_this_machine(self) -> bool:
        return self.site_root is not None and not self.ssh

    def at_attempt(self: StoreT, number: int) -> StoreT:
        """A store for an earlier or a later attempt of the same cluster."""
        other = copy.copy(self)
        other._select_attempt(number)
        return other

    def later_attempts(self: StoreT) -> list[StoreT]:
        """The restarts that may follow this attempt."""
        numbers = range(self.attempt_number + 1, self.plan.max_restarts + 2)
        return [self.at_attempt(number) for number in numbers]

    def advance_to_latest_attempt(self) -> AttemptState:
        """Moves on past every attempt that was restarted, and returns the state of the last."""
        while (state := self.read_state()).restart_cause:
            self._select_attempt(self.attempt_number + 1)
        return state

    def read_state(self) -> AttemptState:
        attempt = self.attempt
        self._cache.pop(attempt.members, None)  # the only one of these files that changes
        # The newest files are read first, so that none is seen without those that came before it.
        files = (
            self._ending_file,
            attempt.finished,
            attempt.again,
            attempt.outcome_file,
            attempt.warning,
            attempt.members,
            attempt.ready,
            attempt.head,
            attempt.started,
            self._allocation_file,
        )
        found = dict(zip(files, self.read_cached(*files), strict=True))
        outcome = found[attempt.outcome_file]
        ready = parse_json(found[attempt.ready], Ready)
        return AttemptState(
            allocation=parse_json(found[self._allocation_file], Allocation),
            started=found[attempt.started] is not None,
            head=parse_json(found[attempt.head], dict[str, Any]),
            ready=ready,
            members=parse_json(found[attempt.members], Members) or ready or Members(),
            warned=found[attempt.warning] is not None,
            outcome=None if outcome is None else attempt.parse_outcome(outcome),
            restart_cause=_as_word(found[attempt.again]),
            finished=found[attempt.finished] is not None,
            ending=parse_json(found[self._ending_file], Ending),
        )

    def periods(self, state: AttemptState, has_ended: bool) -> list[Period | None]:
        """When each attempt that has started ran. `state` is that of the present one."""
        earlier = [self.at_attempt(number) for number in range(1, self.attempt_number)]
        periods = [attempt._period(is_over=True) for attempt in earlier]
        if state.started:
            periods.append(self._period(is_over=has_ended or state.finished))
        return periods

    def time_used(self, state: AttemptState, has_ended: bool) -> int | None:
        """The seconds for which all attempts have run, or None if one of them does not say."""
        seconds = 0.0
        for period in self.periods(state, has_ended):
            if not period:
                return None
            seconds += period.seconds
        return int(seconds)

    def _period(self, is_over: bool) -> Period | None:
        """Cached, since a watcher asks for the status several times a second."""
        key = (self.attempt_number, is_over)
        if key not in self._periods:
            self._periods[key] = self.read_period(is_over)
        return self._periods[key]

    def restart_cause(self) -> str:
        return _as_word(self.read_cached(self.attempt.again)[0])

    def allocation(self) -> Allocation | None:
        return parse_json(self.read_cached(self._allocation_file)[0], Allocation)

    def save_allocation(self, allocation: Allocation) -> None:
        self.write_file(self._allocation_file, encode_json(allocation))

    def save_ending(self, ending: Ending) -> None:
        if self.exists():
            self.write_file(self._ending_file, encode_json(ending))

    def release_lease(self) -> None:
        """Lets the cluster go on without an owner."""
        self.write_file(self.attempt.lease, RELEASED.encode())

    def exists(self) -> bool:
        return self.read_files(self.attempt.plan) != [None]

    def first_node_folders(self) -> list[Path]:
        """The folders of the nodes that this attempt begins with, by rank."""
        return [self.attempt.node(rank) for rank in range(self.plan.resources.total_nodes)]

    def node_names(self) -> list[str]:
        """The names of those nodes."""
        names = self.read_cached(*(folder / "name" for folder in self.first_node_folders()))
        if names and not names[0]:  # the job may have died before its first node could say
            names[:1] = self.read_cached(self.attempt.folder / "host")
        unique: dict[str, None] = {}
        for rank, name in enumerate(names):
            unique[unused_name(_as_word(name) or f"node {rank}", unique)] = None
        return list(unique)

    def node_folder(self, node_id: str) -> Path:
        """The folder with the log of the node that has this `Node.id`."""
        worker_job, _, rank = node_id.rpartition(".")
        # Nodes that came with no job of their own share the attempt's folder.
        if worker_job in ("", "0"):
            return self.attempt.node(int(rank))
        return self.attempt.added(int(worker_job)).node(int(rank))

    def nodes_by_folder(self) -> dict[Path, str]:
        """The name of each node that this attempt has had. One that left may share its name."""
        members = self.read_state().members
        names = dict(zip(self.first_node_folders(), self.node_names(), strict=True))
        names |= {self.node_folder(node.id): node.name for node in members.left}
        names |= {self.node_folder(node.id): node.name for node in members.nodes if node.id}
        return names

    def read_cached(self, *files: Path) -> list[bytes | None]:
        """Like `read_files`, for files that never change once they exist."""
        found = {file: self._cache.get(file) for file in files}
        unread = [file for file, data in found.items() if data is None]
        if unread:
            found.update(zip(unread, self.read_files(*unread), strict=True))
            self._cache.update((file, data) for file, data in found.items() if data is not None)
        return [found[file] for file in files]

    def _select_attempt(self, number: int) -> None:
        self.attempt_number = number
        self.attempt = Attempt(self.folder / "attempts" / str(number))
        # Without a queue, the first allocation serves every attempt.
        job = number if number == 1 or self.plan.queued else 1
        self._allocation_file = self.folder / "allocations" / f"{job}.json"

    @property
    def _ending_file(self) -> Path:
        return self.attempt.folder / "ended.json"


def parse_json(data: bytes | None, model: type[T]) -> T | None:
    """Returns None for a missing file, and for one that a crash of the storage has damaged."""
    try:
        return msgspec.convert(json.loads(data or b""), model)
    except (ValueError, msgspec.ValidationError):
        return None


def _as_word(data: bytes | None) -> str:
    return (data or b"").decode().strip()
