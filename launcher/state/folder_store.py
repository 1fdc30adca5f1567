"""A cluster's folder at its site. docs/formats.md has the layout."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from launcher.config import plan
from launcher.errors import ClusterError, ConfigError
from launcher.hosts import HERE, Host
from launcher.node.attempt import Attempt, Outcome
from launcher.sites import Site
from launcher.util import paths
from launcher.util.files import encode_json, parse_versioned

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}"


class Allocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to find the job again: a scheduler's id, a process, or both."""

    job: str = ""
    host: str = ""
    pid: int = 0
    birth: str = ""  # tells the process from a later one with its pid


@dataclass(frozen=True)
class AttemptState:
    """What an attempt's small files said at one moment."""

    ended: dict[str, Any] | None
    finished: bool
    outcome: Outcome | None
    ready: dict[str, Any] | None
    head: dict[str, Any] | None
    started: bool
    allocation: Allocation | None
    again: str = ""  # why another attempt follows this one, if one does
    warned: bool = False
    members: dict[str, Any] | None = None  # the nodes, once they differ from those of `ready`


class FolderStore:
    """ROOT/clusters/NAME/N, where N counts the uses of the name: earlier results stay put.

    It stands for one job at a time: that of attempt `number`, until `catch_up` moves it on.
    """

    first_slot = 0  # how many of this machine's places for a node come before this job's
    avoid: tuple[str, ...] = ()  # hosts that this job should not get

    def __init__(self, folder: Path, host: Host = HERE, known: plan.Plan | None = None) -> None:
        self.folder, self.host = folder, host
        self.runtime = folder / "runtime"
        self.snapshot = folder / "workdir"
        self._seen: dict[Path, bytes] = {}
        if known:
            self.plan = known
        self._turn_to(1)

    def _turn_to(self, number: int) -> None:
        self.number, jobs = number, self.folder / "allocations"
        self.attempt = Attempt(self.folder / "attempts" / str(number))
        self.script = self.folder / "job.sh" if number == 1 else jobs / f"{number}.sh"
        self.submission = jobs / f"{number}.submit"
        self.variables = jobs / f"{number}.variables"
        # Without a queue, one process or RayCluster serves every attempt.
        self._allocation = jobs / f"{number if number == 1 or self.plan.queued else 1}.json"

    def at(self, number: int) -> FolderStore:
        """The same cluster's earlier or later attempt."""
        other = copy.copy(self)
        other._turn_to(number)
        return other

    def later_attempts(self) -> list[FolderStore]:
        return [self.at(n) for n in range(self.number + 1, self.plan.max_restarts + 2)]

    def advance_to_latest_attempt(self) -> AttemptState:
        while (signs := self.read_state()).again:
            self._turn_to(self.number + 1)
        return signs

    def restart_cause(self) -> str:
        return (self._written_once(self.attempt.again)[0] or b"").decode().strip()

    def decide_restart(self, cause: str) -> bool:
        """For an attempt whose job has ended, perhaps with no time to decide that itself.

        `cause` is the scheduler's, if it gave one that calls for a restart.
        """
        if self.number > self.plan.max_restarts or not self.plan.queued:
            return False
        if not self.host.glob(self.folder / "allocations", f"{self.number + 1}.submit"):
            return False
        script = 'source "$1/restart.sh" && goes_again "$2" "$3"'
        return not self.host.shell(script, self.runtime, self.attempt.folder, cause).code

    @property
    def ended(self) -> Path:
        return self.attempt.folder / "ended.json"

    @property
    def job_plan(self) -> plan.Plan:
        """The plan as this one job is to carry it out."""
        name = self.plan.job_name + (f".{self.number}" if self.number > 1 else "")
        return replace(self.plan, job_name=name)

    def waits_for(self) -> list[str]:
        """The jobs that must have ended before this one may start."""
        earlier = (self.at(number).allocation() for number in range(1, self.number))
        return [allocation.job for allocation in earlier if allocation]

    def profile(self) -> Site | None:
        """The site's profile as it was at `up`. Earlier releases did not keep it."""
        text = self._written_once(self.folder / "site.json")[0]
        return msgspec.convert(json.loads(text), Site) if text else None

    def added_job(self, index: int) -> dict[str, int] | None:
        """What the `scale` of that number asked for, if there has been one."""
        file = Attempt(self.folder / "added" / str(index)).addition
        return parse_json(self._written_once(file)[0])

    def renew_lease(self) -> None:
        self.host.check_output('touch -c "$1"', self.attempt.lease)

    @cached_property
    def plan(self) -> plan.Plan:
        text = self._written_once(self.attempt.plan)[0] or b""
        return parse_versioned(text, str(self.attempt.plan), plan.Plan, plan.VERSION)

    @property
    def place(self) -> tuple[str, str]:
        """The same for every use of one name at one site."""
        return self.host.ssh, str(self.folder.parent)

    @property
    def shown_folder(self) -> str:
        return str(self.folder)

    @property
    def secrets(self) -> dict[str, Any]:
        if not (found := parse_json(self._written_once(self.attempt.secrets)[0])):
            raise ClusterError(f"cannot read {self.attempt.secrets}")
        return found

    def read_state(self) -> AttemptState:
        """Later signs are read first, so that none is seen without those that came before it."""
        attempt = self.attempt
        self._seen.pop(attempt.members, None)  # the one that changes
        ended, finished, again, outcome, warning, members, *earlier = self._written_once(
            *(self.ended, attempt.finished, attempt.again, attempt.outcome_file, attempt.warning),
            *(attempt.members, attempt.ready, attempt.head, attempt.started, self._allocation),
        )
        ready, head, started, allocation = earlier
        return AttemptState(
            ended=parse_json(ended),
            finished=finished is not None,
            outcome=None if outcome is None else attempt.parse_outcome(outcome),
            ready=parse_json(ready),
            head=parse_json(head),
            started=started is not None,
            allocation=msgspec.convert(parse_json(allocation), Allocation | None),
            again=(again or b"").decode().strip(),
            warned=warning is not None,
            members=parse_json(members),
        )

    def allocation(self) -> Allocation | None:
        found = parse_json(self._written_once(self._allocation)[0])
        return None if found is None else msgspec.convert(found, Allocation)

    def save_allocation(self, allocation: Allocation) -> None:
        self.host.write(self._allocation, encode_json(allocation))

    def save_ending(self, ending: object) -> None:
        if self.exists():
            self.host.write(self.ended, encode_json(ending))

    def exists(self) -> bool:
        return self.host.read(self.attempt.plan) != [None]

    def claim(self, outcome: Outcome) -> None:
        """Says how the attempt ended, unless someone has."""
        rank = "-" if outcome.rank is None else outcome.rank
        script = (paths.shipped("scripts") / "outcome.sh").read_text()
        words = (outcome.kind, outcome.phase, rank, outcome.message, outcome.code)
        self.host.check_output(f'{script}\nclaim_outcome "$@"', self.attempt.folder, *words)

    def node_names(self) -> list[str]:
        ranks = range(self.job_plan.resources.nodes)
        names = self._written_once(*(self.attempt.node(rank) / "name" for rank in ranks))
        return [(name or b"").decode().strip() or f"node {n}" for n, name in enumerate(names)]

    def node_folder(self, id: str) -> Path:
        addition, _, rank = id.rpartition(".")
        added = addition not in ("", "0")  # pods that were added share the attempt's folder
        return (Attempt(self.folder / "added" / addition) if added else self.attempt).node(
            int(rank)
        )

    def kept_results(self, wanted: list[str]) -> dict[str, bytes] | None:
        """The results themselves, where they are no longer files on a host."""
        return None

    def holds_objects(self) -> bool:
        """Whether `dispose` has anything to remove."""
        return False

    def dispose(self) -> None:
        """Removes what an ended cluster would otherwise hold on to. A folder holds nothing."""

    def discard(self) -> None:
        """For a job that was refused. The folder above may hold earlier uses of the name."""
        self.host.shell('rm -rf "$1"; rmdir "${1%/*}"', self.folder)

    def _written_once(self, *files: Path) -> list[bytes | None]:
        """Files that never change once they are there, and so are read once."""
        known = {file: self._seen.get(file) for file in files}
        if unseen := [file for file, text in known.items() if text is None]:
            known.update(zip(unseen, self.host.read(*unseen), strict=True))
            self._seen.update((file, text) for file, text in known.items() if text is not None)
        return [known[file] for file in files]


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise ConfigError(
            f"{name!r} cannot name a cluster",
            hint="at most 40 letters, digits, dots, dashes and underscores",
        )


def records_in(host: Host, root: Path, name: str | None = None) -> list[FolderStore]:
    """The latest use of each name, or of one."""
    folders = [file.parent for file in host.glob(root / "clusters", f"{name or '*'}/*/plan.json")]
    uses = sorted((f for f in folders if f.name.isdecimal()), key=lambda folder: int(folder.name))
    return [FolderStore(folder, host) for folder in {use.parent: use for use in uses}.values()]


def upcoming(host: Host, root: Path, name: str) -> FolderStore:
    taken = [int(f.name) for f in host.glob(root / "clusters" / name, "*") if f.name.isdecimal()]
    return FolderStore(root / "clusters" / name / str(max(taken, default=0) + 1), host)


def parse_json(text: bytes | None) -> dict[str, Any] | None:
    """None also for a file that a crash of the storage has emptied."""
    try:
        found: dict[str, Any] = json.loads(text or b"")
    except ValueError:
        return None
    return found
