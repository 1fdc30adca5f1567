"""The files through which a cluster's nodes and its clients tell each other what happened."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

FAILURE_CODE = 125
RESERVE = 4096
AGAIN_CODE = 75  # EX_TEMPFAIL: a command that was warned asks for its next walltime


class Outcome(NamedTuple):
    # exited (the command), stopped (by request), idle, abandoned (by its owner), walltime,
    # signalled (from outside), lost (a node), failed, or refused (it will never be started)
    kind: str
    code: int
    phase: str = "-"
    rank: int | None = None
    message: str = ""


class Attempt:
    """One run of a plan, or of the nodes that one `scale` adds to it.

    Each file has one writer, apart from `outcome`, where the first wins.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cluster = folder.parent.parent
        self.plan = self.cluster / "plan.json"
        self.secrets = self.cluster / "secrets.json"
        self.output = self.cluster / "output"
        self.lease = self.cluster / "lease"
        self.addition = folder / "addition.json"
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
        return Attempt(self.cluster / "attempts" / str(number))

    def node(self, rank: int) -> Path:
        return self.folder / "nodes" / str(rank)

    def node_name(self, rank: int) -> str:
        try:
            return (self.node(rank) / "name").read_text().strip()
        except FileNotFoundError:
            return f"node {rank}"

    def outcome(self) -> Outcome | None:
        try:
            return self.parse_outcome(self.outcome_file.read_bytes())
        except FileNotFoundError:
            return None

    def parse_outcome(self, text: bytes) -> Outcome:
        head, _, message = text.decode(errors="replace").partition("\n")
        try:
            kind, code, phase, rank = head.split()
            return Outcome(
                kind, int(code), phase, None if rank == "-" else int(rank), message.strip()
            )
        except ValueError:  # as a crash of the storage can leave it
            return Outcome("failed", FAILURE_CODE, message=f"{self.outcome_file} is damaged")

    def claim(self, outcome: Outcome) -> None:
        """Records how the attempt ended, unless someone has. scripts/outcome.sh does the same."""
        rank = "-" if outcome.rank is None else outcome.rank
        text = f"{outcome.kind} {outcome.code} {outcome.phase} {rank}\n{outcome.message}\n"
        try:
            draft = _draft(self.outcome_file, text)
        except OSError:  # on a full disk, it goes into the room that `up` has set aside
            draft = self.reserve.replace(self.folder / f".outcome.{os.urandom(4).hex()}")
            with draft.open("r+b") as file:
                full = f"{self.folder} is on a disk that is full\n"
                file.write(os.fsencode(text)[: RESERVE // 2] + os.fsencode(full))
        try:
            os.link(draft, self.outcome_file)
        except FileExistsError:
            pass
        except OSError:  # this file system has no hard links
            if not self.outcome_file.exists():
                draft.replace(self.outcome_file)
        finally:
            draft.unlink(missing_ok=True)


def publish(path: Path, value: object) -> None:
    _draft(path, json.dumps(value, indent=2)).replace(path)


def load(path: Path) -> Any:
    """None until the file is published, and if a crash of the storage has emptied it."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def tail(path: Path, lines: int = 15) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 16384))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return "\n".join([line[:400] for line in text.splitlines() if line.strip()][-lines:])


def _draft(path: Path, text: str) -> Path:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text, "utf-8", "replace")
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    return draft
