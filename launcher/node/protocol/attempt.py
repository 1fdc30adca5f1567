"""The files through which a cluster's nodes and its clients tell each other what happened."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

FAILURE_CODE = 125
RESERVE = 4096  # bytes that `up` sets aside, so that an outcome can be written on a full disk
AGAIN_CODE = 75  # EX_TEMPFAIL: a command that was warned of the walltime asks for a restart
MEMORY_FULL = "memory-full"  # a file in a node's folder, while the node is at its limit
_FIRST_SIGNAL_CODE = 128

OutcomeKind = Literal[
    "exited",  # the command exited
    "stopped",  # the user stopped the cluster
    "idle",  # the idle timeout passed
    "abandoned",  # the owner stopped renewing the lease
    "walltime",  # the time limit was reached
    "signalled",  # a signal came from outside
    "lost",  # a node was lost
    "failed",  # a node could not go on
    "refused",  # the job will never be started
]


class Outcome(NamedTuple):
    """How an attempt ended: why, with which exit code, in which phase and on which node."""

    kind: OutcomeKind
    code: int
    phase: str = "-"
    rank: int | None = None
    message: str = ""

    @property
    def exited_by_itself(self) -> bool:
        """Whether the command exited, and no signal made it."""
        return self.kind == "exited" and self.code < _FIRST_SIGNAL_CODE


class Attempt:
    """The files of one run of a plan, or of one further job that brings it nodes.

    Each file has one writer, except for `outcome`, where the first writer wins.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cluster = folder.parent.parent
        self.plan = self.cluster / "plan.json"
        self.secrets = self.cluster / "secrets.json"
        self.output = self.cluster / "output"
        self.lease = self.cluster / "lease"
        self.job_templates = self.cluster / "templates.json"
        self.addition = folder / "addition.json"
        self.submission = folder / "submit"  # of a job in added/
        self.call = folder / "call"
        self.answer = folder / "answer"
        self.job_log = folder / "job.log"
        self.started = folder / "started"
        self.head = folder / "head.json"
        self.ready = folder / "ready.json"
        self.reserve = folder / "reserve"
        self.members = folder / "members.json"
        self.warning = folder / "warning"
        self.again = folder / "again"
        self.stdout = folder / "stdout"
        self.stderr = folder / "stderr"
        self.finished = folder / "finished"
        self.outcome_file = folder / "outcome"

    def numbered(self, number: int) -> Attempt:
        """Returns the attempt of the same cluster that has this number."""
        return Attempt(self.cluster / "attempts" / str(number))

    def added(self, number: int) -> Attempt:
        """Returns the files of the same cluster's further job that has this number."""
        return Attempt(self.cluster / "added" / str(number))

    def node(self, rank: int) -> Path:
        return self.folder / "nodes" / str(rank)

    def node_name(self, rank: int) -> str:
        try:
            return (self.node(rank) / "name").read_text().strip()
        except FileNotFoundError:
            return f"node {rank}"

    def outcome(self) -> Outcome | None:
        if not has_appeared(self.outcome_file):
            return None
        return self.parse_outcome(self.outcome_file.read_bytes())

    def parse_outcome(self, text: bytes) -> Outcome:
        """Parses an outcome file. A damaged one counts as a failure; an unknown kind is kept."""
        first_line, _, message = text.decode(errors="replace").partition("\n")
        try:
            kind, code, phase, rank = first_line.split()
            return Outcome(
                kind=cast(OutcomeKind, kind),
                code=int(code),
                phase=phase,
                rank=None if rank == "-" else int(rank),
                message=message.strip(),
            )
        except ValueError:  # a crash of the storage can truncate the file
            return Outcome("failed", FAILURE_CODE, message=f"{self.outcome_file} is damaged")

    def set_outcome_if_unset(self, outcome: Outcome) -> None:
        """Records how the attempt ended, unless that is recorded already.

        scripts/lib/outcome.sh does the same for the shell.
        """
        rank = "-" if outcome.rank is None else outcome.rank
        text = f"{outcome.kind} {outcome.code} {outcome.phase} {rank}\n{outcome.message}\n"
        try:
            temporary = _write_temporary(self.outcome_file, text)
        except OSError:  # the disk is full, so overwrite the reserved file
            temporary = self.reserve.replace(self.folder / f".outcome.{os.urandom(4).hex()}")
            with temporary.open("r+b") as file:
                full = f"{self.folder} is on a disk that is full\n"
                file.write(os.fsencode(text)[: RESERVE // 2] + os.fsencode(full))
        try:
            os.link(temporary, self.outcome_file)
        except FileExistsError:
            pass
        except OSError:  # this file system has no hard links
            if not self.outcome_file.exists():
                temporary.replace(self.outcome_file)
        finally:
            temporary.unlink(missing_ok=True)


def has_appeared(path: Path) -> bool:
    """Returns whether a file that another host creates is there yet. See scripts/lib/exists.sh."""
    try:
        return path.name in os.listdir(path.parent)
    except FileNotFoundError:
        return False


def publish(path: Path, value: object) -> None:
    """Writes `value` as JSON, atomically."""
    publish_text(path, json.dumps(value, indent=2))


def publish_text(path: Path, text: str) -> None:
    _write_temporary(path, text).replace(path)


def load(path: Path) -> Any:
    """Reads a JSON file. Returns None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def tail(path: Path, lines: int = 15) -> str:
    """Returns the last lines of a log that are not blank, or "" if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 16384))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line[:400] for line in text.splitlines() if line.strip()][-lines:])


def _write_temporary(path: Path, text: str) -> Path:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_text(text, "utf-8", "replace")
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    return temporary
