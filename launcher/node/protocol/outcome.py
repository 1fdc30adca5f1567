"""Why a job, or one node, is ending. The first process to see a cause records it."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple, cast

from .files import Files

FAILURE_CODE = 125
AGAIN_CODE = 75  # EX_TEMPFAIL: a command that was warned of the walltime asks for a restart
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
    """How a job ended: why, with which exit code, in which phase and on which node."""

    kind: OutcomeKind
    code: int = FAILURE_CODE
    phase: str = "-"
    rank: int | None = None
    message: str = ""

    @property
    def exited_by_itself(self) -> bool:
        """Whether the command exited, and no signal made it."""
        return self.kind == "exited" and self.code < _FIRST_SIGNAL_CODE

    def encode(self) -> bytes:
        rank = "-" if self.rank is None else self.rank
        text = f"{self.kind} {self.code} {self.phase} {rank}\n{self.message}\n"
        return text.encode(errors="replace")


STOPPED = Outcome("stopped", 0)


def parse_outcome(data: bytes | None) -> Outcome | None:
    """Parses an outcome file. A damaged one counts as a failure, and an unknown kind is kept."""
    if data is None:
        return None
    first_line, _, message = data.decode(errors="replace").partition("\n")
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
        return Outcome("failed", message="the record of its outcome is damaged")


def read_outcome(files: Files, file: Path) -> Outcome | None:
    return parse_outcome(files.read_files(file)[0])


def silent_end(has_started: bool, reason: str = "") -> Outcome:
    """Returns the outcome of a job that has ended without recording one."""
    why = f" ({reason})" if reason else ""
    if has_started:  # the job script would have said more, and it runs on the first node
        return Outcome("lost", rank=0, message=f"the job was killed{why}")
    return Outcome("failed", message=f"the job ended before any node started{why}")


def never_starts(reason: str) -> Outcome:
    """Returns the outcome of a job that its scheduler says it can never run."""
    return Outcome("refused", message=f"can never run, so its job was withdrawn\n{reason}")
